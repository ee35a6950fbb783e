"""A FastAPI application, which serves itself as tools when run."""

import sys
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import (
    APIRouter,
    Depends,
    FastAPI,
    Form,
    HTTPException,
    Request,
    UploadFile,
)
from fastapi.security import APIKeyHeader
from pydantic import BaseModel, Field, field_validator

from arbormcp import Server


@asynccontextmanager
async def lifespan(app):
    yield {"items": {}}
    print("The shop has closed.", file=sys.stderr)


def stock(request: Request, key: Annotated[str, Depends(APIKeyHeader(name="X-Key"))]):
    if key != "the-shop-key":
        raise HTTPException(403)
    yield request.state.items


class Item(BaseModel):
    name: str
    price: float = Field(gt=0)
    note: str | None = "none given"
    parts: list["Item"] = []

    @field_validator("name")
    @classmethod
    def is_for_sale(cls, name):
        if name == "moon":
            raise ValueError("the moon is not for sale")
        return name


Stock = Annotated[dict, Depends(stock)]
app = FastAPI(title="Shop", lifespan=lifespan)
files = APIRouter(prefix="/files", tags=["files"])


@app.put("/items/{id}")
def save_item(id: int, item: Item, items: Stock) -> Item:
    items[id] = item
    return item


@app.get("/items/{id}")
async def read_item(id: int, items: Stock) -> Item:
    if id not in items:
        raise HTTPException(404, "No such item")
    return items[id]


@app.get("/crash", operation_id="fail")
async def crash():
    raise RuntimeError("the insides")


@files.post("/{folder:path}")
async def upload(
    folder: str,
    pages: list[UploadFile],
    label: Annotated[str, Form()],
    cover: UploadFile | None = None,
):
    uploads = [*pages, cover] if cover else pages
    found = [
        [one.filename, one.content_type, (await one.read()).hex()] for one in uploads
    ]
    return {"folder": folder, "label": label, "files": found}


app.include_router(files)

if __name__ == "__main__":
    Server.from_openapi(app, output_schemas=True, http_options={"retries": 0}).run()
