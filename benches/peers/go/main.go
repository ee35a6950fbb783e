// The benchmark's tools on the Go SDK. The runtime sees that it has one core.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

type (
	Request = *mcp.CallToolRequest
	Result  = *mcp.CallToolResult
)

type Pair struct {
	A int64 `json:"a"`
	B int64 `json:"b"`
}

type Search struct {
	Query struct {
		Text  string   `json:"text"`
		Tags  []string `json:"tags"`
		Limit int      `json:"limit"`
	} `json:"query"`
}

type Record struct {
	ID    int      `json:"id"`
	Title string   `json:"title"`
	Score float64  `json:"score"`
	Tags  []string `json:"tags"`
}

type Size struct {
	Size int `json:"size"`
}

type Seconds struct {
	Seconds float64 `json:"seconds"`
}

type Item struct {
	Item int `json:"item"`
}

// Output wraps a value, since revisions before 2026-07-28 need an object.
type Output[T any] struct {
	Result T `json:"result"`
}

// By default only two connections are kept, and the other calls would each open one.
var upstream = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 100}}

func plain(text string) Result {
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}
}

func add(_ context.Context, _ Request, in Pair) (Result, Output[int64], error) {
	return nil, Output[int64]{in.A + in.B}, nil
}

func search(_ context.Context, _ Request, in Search) (Result, Output[[]Record], error) {
	records := make([]Record, in.Query.Limit)
	for id := range records {
		title := in.Query.Text + " " + strconv.Itoa(id)
		records[id] = Record{id, title, float64(id) + 0.5, in.Query.Tags}
	}
	return nil, Output[[]Record]{records}, nil
}

func text(_ context.Context, _ Request, in Size) (Result, any, error) {
	return plain(strings.Repeat("x", in.Size)), nil, nil
}

func sleep(ctx context.Context, _ Request, in Seconds) (Result, any, error) {
	select {
	case <-time.After(time.Duration(in.Seconds * float64(time.Second))):
		return plain("awake"), nil, nil
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
}

func fetch(ctx context.Context, _ Request, in Item) (Result, Output[int], error) {
	url := os.Getenv("BENCH_UPSTREAM") + "/" + strconv.Itoa(in.Item)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, Output[int]{}, err
	}
	response, err := upstream.Do(request)
	if err != nil {
		return nil, Output[int]{}, err
	}
	defer response.Body.Close()
	var item struct{ ID int }
	err = json.NewDecoder(response.Body).Decode(&item)
	return nil, Output[int]{item.ID}, err
}

func main() {
	options := &mcp.ServerOptions{SchemaCache: mcp.NewSchemaCache()}
	server := mcp.NewServer(&mcp.Implementation{Name: "bench", Version: "1.0.0"}, options)
	mcp.AddTool(server, &mcp.Tool{Name: "add"}, add)
	mcp.AddTool(server, &mcp.Tool{Name: "add_sync"}, add)
	mcp.AddTool(server, &mcp.Tool{Name: "search"}, search)
	mcp.AddTool(server, &mcp.Tool{Name: "text"}, text)
	mcp.AddTool(server, &mcp.Tool{Name: "sleep"}, sleep)
	mcp.AddTool(server, &mcp.Tool{Name: "fetch"}, fetch)
	wanted, _ := strconv.Atoi(os.Getenv("BENCH_TOOLS"))
	for number := 6; number < wanted; number++ {
		mcp.AddTool(server, &mcp.Tool{Name: fmt.Sprintf("extra_%d", number)}, add)
	}

	port := os.Getenv("PORT")
	if port == "" {
		if err := server.Run(context.Background(), &mcp.StdioTransport{}); err != nil {
			log.Fatal(err)
		}
		return
	}
	http.Handle("/mcp", mcp.NewStreamableHTTPHandler(
		func(*http.Request) *mcp.Server { return server },
		&mcp.StreamableHTTPOptions{Stateless: true, JSONResponse: true},
	))
	log.Fatal(http.ListenAndServe("127.0.0.1:"+port, nil))
}
