"""Asks the hub which files a repository has and fetches them, so that no failure looks like a missing file."""

import json
import logging
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import TypeVar
from uuid import uuid4

from core_engine.contracts.errors import ConfigError

logger = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 15.0
_PATIENCE_WITH_A_CACHE = 2.0
_COMMIT = re.compile("[0-9a-f]{40}")
_PART = re.compile(r"-\d{5}-of-(\d{5})")
_NEARLY_UNIVERSAL = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


def list_files(
    repository: str, revision: str | None, *, with_weights: bool, selector: str = "", root: str | None = None
) -> tuple[str, frozenset[str]]:
    """The commit that a revision stands for, and its files. The cache answers if the hub does not."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import OfflineModeIsEnabled
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    revision = revision or "main"
    try:
        validate_repo_id(repository)
    except ValueError:
        raise ConfigError(f"'{repository}' is no file or folder here and no name on the hub; check the path") from None
    cache = _Cache(repository, root, selector)
    cached = cache.commit(revision)
    if cached == revision and (names := cache.listing(revision)):
        return revision, names
    is_usable = cached is not None and (not with_weights or cache.has_weights(cached))
    patience, hub = _PATIENCE_WITH_A_CACHE if is_usable else PATIENCE, HfApi()
    try:
        answer = _within(patience, lambda: hub.model_info(repository, revision=revision, timeout=PATIENCE))
        if not (answer.sha and _COMMIT.fullmatch(answer.sha) and answer.siblings):
            raise ValueError("its answer lists no files")
    except Exception as error:  # the hub's client lets its transport's errors through
        if cached is None or not (is_usable or cache.listing(cached)):  # a guessed list must not guide a download
            raise ConfigError(
                f"'{repository}' at revision '{revision}' is no file or folder here and could not be fetched "
                f"from the hub ({_cause(error)}); {_remedy(error)}"
            ) from error
        if not isinstance(error, OfflineModeIsEnabled):  # which the user asked for
            logger.warning("using the cached '%s', as the hub failed: %s", repository, _cause(error))
        return cached, cache.listing(cached) or cache.presumed_listing(cached)
    names = frozenset(sibling.rfilename for sibling in answer.siblings)
    with suppress(OSError):  # a cache may be read-only
        cache.record(revision, answer.sha, names)
    return answer.sha, names


def fetch(repository: str, commit: str, name: str, root: str | None = None) -> Path | None:
    """None only if the hub says that there is no such file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        if known := try_to_load_from_cache(repository, name, cache_dir=root, revision=commit):
            return Path(known) if isinstance(known, str) else None
        # The download would retry a failing hub for minutes, and then not say how it failed.
        url = hf_hub_url(repository, name, revision=commit)
        _within(PATIENCE, lambda: get_hf_file_metadata(url, timeout=PATIENCE))
        return Path(hf_hub_download(repository, name, cache_dir=root, revision=commit))
    except Exception as error:
        if _status(error) == 404 and not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
            return None
        raise ConfigError(
            f"cannot fetch {name} of '{repository}', and it is not cached: {_cause(error)}\n  fix: {_remedy(error)}; "
            f"if the cached files are all that the model has, give their folder, {snapshot(repository, commit, root)}"
        ) from error


def snapshot(repository: str, commit: str, root: str | None = None) -> Path:
    return _Cache(repository, root).folder / "snapshots" / commit


class _Cache:
    """A repository's folder in the hub's cache. Without a list, a file never fetched looks like one that is absent."""

    def __init__(self, repository: str, root: str | None, selector: str = "") -> None:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        self._repository, self._selector = repository, selector.lower()
        self.folder = Path(root or constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))

    def commit(self, revision: str) -> str | None:
        """While an update is unfinished, the commit before it."""
        commits = [revision]
        for kind in ("refs", "earlier"):
            with suppress(OSError, ValueError):
                commits.append((self.folder / kind / revision).read_text().strip())
        cached = [one for one in commits if _COMMIT.fullmatch(one) and any(self.folder.glob(f"snapshots/{one}/*"))]
        return next(filter(self._is_whole, cached), cached[0] if cached else None)

    def has_weights(self, commit: str) -> bool:
        root = self.folder / "snapshots" / commit
        if self._selector:
            names = {path.relative_to(root).as_posix().lower() for path in root.rglob("*.*")}
            return any(self._selector in name and names.issuperset(_all_parts(name)) for name in names)
        return any(path.suffix in (".safetensors", ".bin") for path in root.glob("*"))

    def _is_whole(self, commit: str) -> bool:
        """The weights are fetched last."""
        root = self.folder / "snapshots" / commit
        for index in root.glob("*.index.json"):
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                if all((root / name).exists() for name in {*json.loads(index.read_bytes())["weight_map"].values()}):
                    return True
        return self.has_weights(commit) and not any(root.glob("*.index.json"))

    def listing(self, commit: str) -> frozenset[str] | None:
        for kind in ("listings", "trees"):  # ours, and the one that `hf download` leaves
            with suppress(OSError, ValueError, KeyError):
                return frozenset(json.loads((self.folder / kind / f"{commit}.json").read_bytes())["files"])
        return None

    def presumed_listing(self, commit: str) -> frozenset[str]:
        """What is cached, and what a model is not run without unless the hub has said that it is absent."""
        root = self.folder / "snapshots" / commit
        names = {path.relative_to(root).as_posix() for path in root.rglob("*") if not path.is_dir()}
        logger.warning("the cache has no list of the files of '%s'; one start online makes it", self._repository)
        if (self.folder / ".no_exist" / commit).is_dir():  # whatever notes absences would have noted this one
            names.add("chat_template.jinja")
        if "tokenizer_config.json" not in names:  # nobody has looked for its template
            names |= {"chat_template.jinja", "chat_template.json"}
        return frozenset({*names, *_NEARLY_UNIVERSAL})

    def record(self, revision: str, commit: str, names: frozenset[str]) -> None:
        (self.folder / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        self._write(self.folder / "listings" / f"{commit}.json", json.dumps({"files": sorted(names)}))
        if revision != commit:  # files are fetched by commit, which leaves no reference
            if (earlier := self.commit(revision)) and earlier != commit:
                self._write(self.folder / "earlier" / revision, earlier)
            self._write(self.folder / "refs" / revision, commit)

    def _write(self, path: Path, text: str) -> None:
        """Whole or not at all, as other engines may be starting."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f".{uuid4().hex}"
        draft.write_text(text)
        draft.replace(path)


def _within(seconds: float, call: Callable[[], T]) -> T:
    """The client's own timeout leaves out the name's look-up, and starts again for each of the host's addresses."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = Thread(target=run, name="hub", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cause(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP status {status}"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _remedy(error: Exception) -> str:
    if _status(error) in (401, 403, 404):
        return "check the name, the revision and, for a gated or private model, HF_TOKEN"
    if _status(error):
        return "try again later"
    if isinstance(error, OSError) and error.errno:
        return "make download_dir or HF_HUB_CACHE a writable folder with room, and try again"
    return "check the connection, HF_ENDPOINT and HF_HUB_OFFLINE, and try again"


def _all_parts(name: str) -> list[str]:
    count = int(part[1]) if (part := _PART.search(name)) else 1
    return [_PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]
