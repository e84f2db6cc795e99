"""The LoRA adapters that are served by name, and the routes that change them."""

import os
import threading
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from core_engine.contracts.errors import RequestError
from core_engine.engine.adapters import Adapter, Adapters
from core_engine.loaders import peft
from core_engine.server.errors import ApiError
from core_engine.server.settings import ServerSettings


class UnloadRequest(BaseModel):
    model_config = ConfigDict(strict=True)

    lora_name: str = Field(min_length=1, max_length=256)


class LoadRequest(UnloadRequest):
    lora_path: str = Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")
    load_inplace: bool = False


class ServedAdapters:
    def __init__(self, adapters: Adapters, settings: ServerSettings) -> None:
        self._adapters, self._settings = adapters, settings
        self._changing = threading.Lock()
        self.by_name: dict[str, Adapter] = {name: adapters.read(path) for name, path in settings.lora_modules.items()}
        """Replaced and never changed, so it can be read without the lock."""

    def load(self, body: LoadRequest) -> None:
        name, path = body.lora_name, self._confined(body.lora_path)
        with self._changing:
            if name in self._settings.model_names:
                raise RequestError(f"{name!r} is the model's own name; choose another lora_name")
            if name in self.by_name and not body.load_inplace:
                raise RequestError(f"the adapter {name!r} is loaded already; unload it, or set load_inplace")
            if name not in self.by_name and len(self.by_name) >= self._adapters.most_kept:
                raise RequestError(f"{len(self.by_name)} adapters are loaded; unload one, or raise --max-cpu-loras")
            self.by_name = self.by_name | {name: self._adapters.read(str(path))}

    def unload(self, name: str) -> None:
        self._folder()
        with self._changing:
            if name not in self.by_name:
                raise ApiError(404, f"no adapter is loaded as {name!r}", param="lora_name")
            self.by_name = {other: adapter for other, adapter in self.by_name.items() if other != name}

    def _folder(self) -> Path:
        if self._settings.lora_folder is None:
            raise ApiError(403, "adapters cannot be changed while serving; start the server with --lora-folder")
        return self._settings.lora_folder

    def _confined(self, asked: str) -> Path:
        """One answer for what is outside and what is missing, so that nothing is learnt of other files."""
        folder = self._folder()
        path = Path(os.path.realpath(folder / asked))
        files = [Path(os.path.realpath(path / name)) for name in (peft.CONFIG, *peft.WEIGHTS)]
        if not all(one.is_relative_to(folder) for one in (path, *files)) or not os.path.isfile(files[0]):
            remedy = f"give the folder that has its {peft.CONFIG}, relative to that one"
            message = f"{asked!r:.200} is no adapter inside the server's --lora-folder; {remedy}"
            raise ApiError(400, message, param="lora_path")
        return path


def add_adapter_routes(app: FastAPI, adapters: ServedAdapters) -> None:
    """These are not coroutines, so they run off the event loop."""

    @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    def load_lora_adapter(body: LoadRequest, request: Request) -> PlainTextResponse:
        adapters.load(body)
        return PlainTextResponse(f"the adapter {body.lora_name!r} is loaded")

    @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    def unload_lora_adapter(body: UnloadRequest, request: Request) -> PlainTextResponse:
        adapters.unload(body.lora_name)
        return PlainTextResponse(f"the adapter {body.lora_name!r} is unloaded")
