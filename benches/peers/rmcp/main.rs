//! The benchmark's tools on the Rust SDK. One thread, since the server has one core.

use std::{env, sync::Arc, time::Duration};

use axum::serve::ListenerExt;
use rmcp::handler::server::{router::tool::ToolRouter, wrapper::Parameters};
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
};
use rmcp::{Json, ServerHandler, ServiceExt, schemars, tool, tool_handler, tool_router};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, JsonSchema)]
struct Pair {
    a: i64,
    b: i64,
}

#[derive(Deserialize, JsonSchema)]
struct Query {
    text: String,
    tags: Vec<String>,
    limit: u32,
}

#[derive(Deserialize, JsonSchema)]
struct Search {
    query: Query,
}

#[derive(Serialize, JsonSchema)]
struct Record {
    id: u32,
    title: String,
    score: f64,
    tags: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Size {
    size: usize,
}

#[derive(Deserialize, JsonSchema)]
struct Seconds {
    seconds: f64,
}

/// Revisions before 2026-07-28 need an object.
#[derive(Serialize, JsonSchema)]
struct Output<T> {
    result: T,
}

#[derive(Clone)]
struct Bench(Arc<ToolRouter<Self>>);

#[tool_router]
impl Bench {
    #[tool]
    async fn add(&self, Parameters(Pair { a, b }): Parameters<Pair>) -> Json<Output<i64>> {
        Json(Output { result: a + b })
    }

    #[tool]
    fn add_sync(&self, Parameters(Pair { a, b }): Parameters<Pair>) -> Json<Output<i64>> {
        Json(Output { result: a + b })
    }

    #[tool]
    async fn search(
        &self,
        Parameters(Search { query }): Parameters<Search>,
    ) -> Json<Output<Vec<Record>>> {
        let record = |id| Record {
            id,
            title: format!("{} {id}", query.text),
            score: f64::from(id) + 0.5,
            tags: query.tags.clone(),
        };
        Json(Output {
            result: (0..query.limit).map(record).collect(),
        })
    }

    #[tool]
    async fn text(&self, Parameters(Size { size }): Parameters<Size>) -> String {
        "x".repeat(size)
    }

    #[tool]
    async fn sleep(&self, Parameters(Seconds { seconds }): Parameters<Seconds>) -> String {
        tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
        "awake".into()
    }
}

#[tool_handler(router = self.0)]
impl ServerHandler for Bench {}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut tools = Bench::tool_router();
    let add = tools.map["add"].clone();
    for number in tools.map.len()..env::var("BENCH_TOOLS")?.parse()? {
        let mut extra = add.clone();
        extra.attr.name = format!("extra_{number}").into();
        tools.add_route(extra);
    }
    let bench = Bench(Arc::new(tools));
    let Ok(port) = env::var("PORT") else {
        bench
            .serve(rmcp::transport::stdio())
            .await?
            .waiting()
            .await?;
        return Ok(());
    };
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true);
    let service = StreamableHttpService::new(
        move || Ok(bench.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).expect("a live socket"));
    Ok(axum::serve(listener, axum::Router::new().nest_service("/mcp", service)).await?)
}
