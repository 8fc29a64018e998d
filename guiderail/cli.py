"""The `guiderail` command. A service is imported only by the command that runs it, so `--help` is instant."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from guiderail import supervisor

app = typer.Typer(
    help="An LLM server whose replies fit a schema.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Dtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"


def _flag(name: str, meaning: str, **options: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"GUIDERAIL_{name.upper().replace('-', '_')}", help=meaning, **options)


def _switch(name: str, meaning: str) -> Any:
    flags, variable = f"--enable-{name}/--no-enable-{name}", f"GUIDERAIL_ENABLE_{name.upper().replace('-', '_')}"
    return typer.Option(flags, envvar=variable, help=meaning, rich_help_panel="Mechanisms")


Host = Annotated[str, _flag("host", "The address to listen on.")]
Port = Annotated[int, _flag("port", "The inference API's port.", min=0, max=65535)]
RegistryPort = Annotated[int, _flag("registry-port", "The registry's port.", min=0, max=65535)]
DataDir = Annotated[Path, _flag("data-dir", "Where the registry and snapshots are kept.")]
Link = Annotated[str, _flag("link", "The ZeroMQ endpoint that the compiler binds and decoders connect to.")]
DatabaseUrl = Annotated[
    str | None, _flag("database-url", "An SQLAlchemy URL.", show_default="SQLite in the data folder")
]
CompileWorkers = Annotated[int, _flag("compile-workers", "The most processes that compile at once.", min=1)]
Model = Annotated[str, _flag("model", "A name on the Hugging Face Hub, or a folder.")]
ServedModelName = Annotated[
    str | None, _flag("served-model-name", "The model's name in the API.", show_default="--model")
]
MaxModelLen = Annotated[
    int | None, _flag("max-model-len", "The most tokens of prompt and reply.", min=2, show_default="all that fit")
]
Precision = Annotated[Dtype, _flag("dtype", "The precision to compute in. On a CPU, auto is float32.")]
MaxNumSeqs = Annotated[int, _flag("max-num-seqs", "The most requests in one step.", min=1)]
MaxNumBatchedTokens = Annotated[int, _flag("max-num-batched-tokens", "The most tokens in one step.", min=1)]
KvCacheMemoryBytes = Annotated[int, _flag("kv-cache-memory-bytes", "The size of the KV pool.", min=1)]
GrammarCacheBytes = Annotated[int, _flag("grammar-cache-bytes", "The limit on plans, states and masks.", min=1 << 20)]
PrefixCaching = Annotated[bool, _switch("prefix-caching", "Compute a shared prefix once.")]
SharedAttention = Annotated[bool, _switch("shared-attention", "Read a shared prefix once for many rows.")]
JumpForward = Annotated[bool, _switch("jump-forward", "Append the text that a grammar forces.")]
Drafts = Annotated[bool, _switch("drafts", "Guess ahead, and check the guesses in the same pass.")]

HOST, PORT, REGISTRY_PORT, LINK = "127.0.0.1", 8000, 8081, "tcp://127.0.0.1:5570"
DATA_DIR = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "guiderail"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
COMPILE_WORKERS, SEQUENCES, BATCHED_TOKENS, KV_BYTES, GRAMMAR_BYTES = 4, 64, 512, 2 << 30, 512 << 20


@app.command()
def serve(
    context: typer.Context,
    model: Model = MODEL,
    host: Host = HOST,
    port: Port = PORT,
    registry_port: RegistryPort = REGISTRY_PORT,
    data_dir: DataDir = DATA_DIR,
    database_url: DatabaseUrl = None,
    compile_workers: CompileWorkers = COMPILE_WORKERS,
    served_model_name: ServedModelName = None,
    max_model_len: MaxModelLen = None,
    dtype: Precision = Dtype.AUTO,
    max_num_seqs: MaxNumSeqs = SEQUENCES,
    max_num_batched_tokens: MaxNumBatchedTokens = BATCHED_TOKENS,
    kv_cache_memory_bytes: KvCacheMemoryBytes = KV_BYTES,
    grammar_cache_bytes: GrammarCacheBytes = GRAMMAR_BYTES,
    enable_prefix_caching: PrefixCaching = True,
    enable_shared_attention: SharedAttention = True,
    enable_jump_forward: JumpForward = True,
    enable_drafts: Drafts = True,
) -> None:
    """Start the compiler and a decoder, as two processes."""
    with _service("serve"):
        from shared import serving

        if port == registry_port != 0:
            _fail(f"--port and --registry-port are both {port}")
        for number in (port, registry_port):
            serving.claim(host, number).close()
    settings = {f"GUIDERAIL_{name.upper()}": str(value) for name, value in context.params.items() if value is not None}
    raise typer.Exit(supervisor.run(settings))


@app.command()
def compiler(
    host: Host = HOST,
    registry_port: RegistryPort = REGISTRY_PORT,
    link: Link = LINK,
    data_dir: DataDir = DATA_DIR,
    database_url: DatabaseUrl = None,
    compile_workers: CompileWorkers = COMPILE_WORKERS,
) -> None:
    """Start the compiler service: the registry, and the link that decoders connect to."""
    with _service("compiler"):
        from compiler_service.service import compiler_service
        from shared import serving

        service = compiler_service(data_dir=data_dir, link=link, database_url=database_url, workers=compile_workers)
        serving.run("the registry", service, serving.claim(host, registry_port))


@app.command()
def decode(
    model: Model = MODEL,
    host: Host = HOST,
    port: Port = PORT,
    link: Link = LINK,
    data_dir: DataDir = DATA_DIR,
    served_model_name: ServedModelName = None,
    max_model_len: MaxModelLen = None,
    dtype: Precision = Dtype.AUTO,
    max_num_seqs: MaxNumSeqs = SEQUENCES,
    max_num_batched_tokens: MaxNumBatchedTokens = BATCHED_TOKENS,
    kv_cache_memory_bytes: KvCacheMemoryBytes = KV_BYTES,
    grammar_cache_bytes: GrammarCacheBytes = GRAMMAR_BYTES,
    enable_prefix_caching: PrefixCaching = True,
    enable_shared_attention: SharedAttention = True,
    enable_jump_forward: JumpForward = True,
    enable_drafts: Drafts = True,
) -> None:
    """Start the decode service: the model and the OpenAI-compatible API."""
    with _service("serve"):
        from shared import serving

        claimed = serving.claim(host, port)
        from decode_service.engine.messages import Mechanisms
        from decode_service.service import Settings, decode_service

        limits = max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_memory_bytes, grammar_cache_bytes
        mechanisms = Mechanisms(enable_prefix_caching, enable_shared_attention, enable_jump_forward, enable_drafts)
        service = decode_service(Settings(model, served_model_name, *limits, mechanisms, data_dir, link))
        serving.run("the inference API", service, claimed)


@contextmanager
def _service(extra: str) -> Iterator[None]:
    """Set up logging, and turn a failure to start into one line."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in ("compiler_service", "decode_service", "guiderail", "shared"):
        logging.getLogger(package).setLevel(logging.INFO)
    supervisor.end_with_supervisor()
    try:
        from shared.serving import StartupError

        try:
            yield
        except StartupError as error:
            _fail(str(error))
    except ModuleNotFoundError as error:
        _fail(f"{error.name} is not installed; this command needs Guiderail's '{extra}' extra")


def _fail(message: str) -> NoReturn:
    typer.echo(f"guiderail: {message}", err=True)
    raise typer.Exit(1)
