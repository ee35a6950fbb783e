"""`arbormcp prompt`: fill in one prompt."""

from argparse import Namespace

from arbormcp._client.messages import Json

from .asking import ask, named_texts, readable
from .session import Session
from .terminal import one_line, print_json


def main(options: Namespace) -> int:
    """Print the prompt's messages, each after its role."""
    # The protocol carries a prompt's arguments as text.
    params = {"name": options.prompt, "arguments": named_texts(options.arguments)}

    async def get(session: Session) -> tuple[Json, list[str]]:
        result = await session.request("prompts/get", params)
        messages = [
            f"{one_line(message['role'])}: {readable(message['content'])}"
            for message in result["messages"]
        ]
        return result, messages

    result, messages = ask(options, get)
    if options.json:
        print_json(result)
    else:
        print(*messages, sep="\n\n")
    return 0
