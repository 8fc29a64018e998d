"""Declares the services' flags. Their defaults are in `services` and `model_flags`, with the code that uses them.

Each has a variable: `--max-model-len` is `GUIDERAIL_MAX_MODEL_LEN`.
"""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

HOST, LINK = "127.0.0.1", "tcp://127.0.0.1:5570"
DATA_DIR = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "guiderail"
AUTO = -1  # As `--max-model-len`: all that fit.


def _flag(name: str, meaning: str, *aliases: str, **options: Any) -> Any:
    variable = f"GUIDERAIL_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", *aliases, envvar=variable, help=meaning, **options)


def _size(name: str, meaning: str, default: str | bool = True, *, least: float = 1, **options: Any) -> Any:
    return _flag(name, meaning, min=least, show_default=default, rich_help_panel="Capacity", **options)


def _amount(name: str, meaning: str, default: str | bool = True, *, least: int = 1, has_auto: bool = False) -> Any:
    """Declare a flag for a size that may have a suffix, as in vLLM: 32k is 32,000, and 32K is 32,768."""

    def parse(given: str | int) -> int:
        text = str(given).strip()
        if has_auto and text.lower() in ("auto", str(AUTO)):
            return AUTO
        if not (found := re.fullmatch(r"\+?(\d[\d_]*)|(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
            raise typer.BadParameter(f"'{text}' is not a whole number, or one such as 32k (32,000) or 32K (32,768)")
        whole, number, suffix = found.groups()
        unit = (1024 if suffix.isupper() else 1000) ** ("kmgt".index(suffix.lower()) + 1) if suffix else 1
        if (amount := int(Decimal(whole or number) * unit)) < least:
            raise typer.BadParameter(f"it must be at least {least}")
        return amount

    return _flag(name, meaning, parser=parse, metavar="SIZE", show_default=default, rich_help_panel="Capacity")


def _model(name: str, meaning: str, **options: Any) -> Any:
    return _flag(name, meaning, rich_help_panel="Model", **options)


def _hardware(name: str, meaning: str, *aliases: str, **options: Any) -> Any:
    return _flag(name, meaning, *aliases, rich_help_panel="Hardware", **options)


def _lora(name: str, meaning: str, **options: Any) -> Any:
    return _flag(name, meaning, rich_help_panel="LoRA adapters", **options)


def _style(name: str, meaning: str) -> Any:
    return _flag(name, meaning, rich_help_panel="Defaults for structured_outputs")


def _access(name: str, meaning: str, *aliases: str, **options: Any) -> Any:
    return _flag(name, meaning, *aliases, rich_help_panel="Access", **options)


def _secrets(given: list[str] | None) -> list[str] | None:
    if any(not key or not key.isascii() or not key.isprintable() or " " in key for key in given or ()):
        raise typer.BadParameter("a key is printable ASCII without spaces")
    return given


def _link_secret(given: str | None) -> str | None:
    if given is not None and len(given) < 16:
        raise typer.BadParameter("it must have at least 16 characters; `openssl rand -hex 32` makes one")
    return given


def _switch(name: str, meaning: str, default: str | bool = True) -> Any:
    flags, variable = f"--enable-{name}/--no-enable-{name}", f"GUIDERAIL_ENABLE_{name.upper().replace('-', '_')}"
    return typer.Option(flags, envvar=variable, help=meaning, show_default=default, rich_help_panel="Mechanisms")


Host = Annotated[str, _flag("host", "The address to listen on.")]
Port = Annotated[int, _flag("port", "The inference API's port.", min=0, max=65535)]
RegistryPort = Annotated[int, _flag("registry-port", "The registry's port.", min=0, max=65535)]
DataDir = Annotated[Path, _flag("data-dir", "Where the registry and snapshots are kept.")]
Link = Annotated[str, _flag("link", "The ZeroMQ endpoint that the compiler binds and decoders connect to.")]
DatabaseUrl = Annotated[
    str | None, _flag("database-url", "An SQLAlchemy URL.", show_default="SQLite in the data folder")
]
CompileWorkers = Annotated[int, _flag("compile-workers", "The most processes that compile at once.", min=1)]
InferenceUrl = Annotated[
    str | None, _flag("inference-url", "Where a browser reaches a decoder. serve sets it.", show_default=False)
]
DrainSeconds = Annotated[float, _flag("drain-seconds", "How long requests may go on after SIGTERM.", min=0)]
Config = Annotated[
    Path | None, typer.Option("--config", help="A YAML file of flags. Those on the command line take precedence.")
]

Model = Annotated[str, _model("model", "A name on the Hugging Face Hub, or a folder. It may also come by position.")]
ServedModelName = Annotated[
    str | None,
    _model("served-model-name", "The model's names in the API. Replies have the first.", show_default="--model"),
]
Revision = Annotated[str | None, _model("revision", "A branch, a tag or a commit on the hub.", show_default="main")]
Tokenizer = Annotated[
    str | None, _model("tokenizer", "Another name or folder, for the tokenizer.", show_default="--model")
]
TokenizerRevision = Annotated[str | None, _model("tokenizer-revision", "The tokenizer's branch, tag or commit.")]
ChatTemplate = Annotated[
    str | None, _model("chat-template", "A Jinja template, or its file.", show_default="the model's")
]
DefaultChatTemplateKwargs = Annotated[
    str, _model("default-chat-template-kwargs", "Values for the template, unless a request sets them.", metavar="JSON")
]
ToolCallParser = Annotated[
    str | None, _model("tool-call-parser", "The format of tool calls, by vLLM's name. By default, the template's.")
]
ReasoningParser = Annotated[
    str | None,
    _model("reasoning-parser", "The marks around thoughts, by vLLM's name, or none. By default, the model's."),
]
GenerationConfig = Annotated[
    str, _model("generation-config", "Sampling defaults: auto for the model's, vllm for none, or a folder or file.")
]
OverrideGenerationConfig = Annotated[
    str, _model("override-generation-config", "Sampling defaults that replace those.", metavar="JSON")
]
HfOverrides = Annotated[str, _model("hf-overrides", "Settings that replace those of config.json.", metavar="JSON")]
Quantization = Annotated[
    str | None,
    _model(
        "quantization",
        "Round 16-bit weights as they load: int8 for a CPU, fp8 for a GPU. A quantized checkpoint needs no flag.",
    ),
]
DownloadDir = Annotated[
    Path | None, _model("download-dir", "Where downloads are kept.", show_default="the hub's cache")
]
HfToken = Annotated[str | None, _model("hf-token", "For a gated or private model.", show_default="HF_TOKEN")]

EnableLora = Annotated[bool, _switch("lora", "Serve LoRA adapters, which a request names as its model.")]
LoraModules = Annotated[
    str | None, _lora("lora-modules", "Adapters to serve: folders, or names on the hub.", metavar="NAME=PATH...")
]
MaxLoras = Annotated[int, _lora("max-loras", "The most adapters in a step. Others take turns.", min=1)]
MaxLoraRank = Annotated[int, _lora("max-lora-rank", "The greatest rank of an adapter.", min=1)]
AllowedLoraDir = Annotated[
    Path | None, _lora("allowed-lora-dir", "A folder from which a register key may load adapters while serving.")
]

ApiKeys = Annotated[
    list[str] | None, _access("api-key", "A key that generates and reads the registry. Repeatable.", callback=_secrets)
]
RegisterKeys = Annotated[
    list[str] | None,
    _access("register-key", "A key that also changes the registry, and adapters. Repeatable.", callback=_secrets),
]
LinkKey = Annotated[
    str | None, _access("link-key", "A secret that both services share, for CURVE on the link.", callback=_link_secret)
]
AllowedOrigins = Annotated[
    list[str] | None, _access("allowed-origins", "A site whose pages may call the decoder, or *. Repeatable.")
]
AllowedHosts = Annotated[
    list[str] | None, _access("allowed-hosts", "A name to answer to when there are no keys, or *. Repeatable.")
]
AllowUnauthenticated = Annotated[
    bool, _access("allow-unauthenticated", "Listen beyond loopback without keys.", " /--no-allow-unauthenticated")
]

MaxModelLen = Annotated[
    int | None, _amount("max-model-len", "The most tokens of prompt and reply.", "all that fit", least=2, has_auto=True)
]
MaxNumSeqs = Annotated[int | None, _size("max-num-seqs", "The most choices (replies) in one step.", "64; 256 on a GPU")]
MaxNumQueued = Annotated[int, _size("max-num-queued", "The most choices that run or wait. More get a 429.")]
ApiServerCount = Annotated[int, _size("api-server-count", "How many processes serve the API, on one port.")]
MaxNumBatchedTokens = Annotated[
    int | None, _amount("max-num-batched-tokens", "The most tokens in one step.", "512; 2048 on a GPU")
]
KvCacheMemoryBytes = Annotated[
    int | None, _amount("kv-cache-memory-bytes", "The size of each rank's KV pool.", "2 GiB; what is left of a GPU")
]
GpuMemoryUtilization = Annotated[
    float, _size("gpu-memory-utilization", "The share of each GPU's memory to use.", least=0.01, max=1)
]
GrammarCacheBytes = Annotated[
    int, _amount("grammar-cache-bytes", "The limit on snapshots, states and masks.", least=1 << 20)
]

Whitespace = Annotated[
    Literal["flexible", "spaced", "compact"], _style("whitespace", "flexible leaves the layout of JSON to the model.")
]
KeyOrder = Annotated[
    Literal["auto", "declared", "any"],
    _style("key-order", "auto fixes only the order of required keys, and none in tools."),
]
ExtraKeys = Annotated[
    Literal["auto", "allow", "declared"],
    _style("extra-keys", "auto allows none beside properties, unless the schema does."),
]

Kernels = Annotated[
    Literal["auto", "numba", "triton", "torch"],
    _hardware("kernels", "auto is triton on a GPU. numba keeps to the CPU."),
]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    _hardware("dtype", "The precision to compute in. auto is bfloat16 where that is fast, or else float32."),
]
CpuMatmul = Annotated[
    Literal["auto", "dot", "widening", "onednn", "torch"],
    _hardware("cpu-matmul", "Numba's matrix product. auto is the fastest for the precision and the weights."),
]
KvCacheDtype = Annotated[
    Literal["auto", "fp8"], _hardware("kv-cache-dtype", "fp8 halves a GPU's KV pool. auto is --dtype.")
]
TensorParallelSize = Annotated[
    int, _hardware("tp", "How many GPUs, or processes on a CPU, share each layer.", "--tensor-parallel-size", min=1)
]

PrefixCaching = Annotated[bool, _switch("prefix-caching", "Compute a shared prefix once.")]
SharedAttention = Annotated[bool, _switch("shared-attention", "Read a shared prefix once for many rows.")]
JumpForward = Annotated[bool, _switch("jump-forward", "Append the text that a grammar forces.")]
Drafts = Annotated[bool, _switch("drafts", "Guess ahead, and check the guesses in the same pass.")]
_IF_IT_WORKS = "on, if it passes its check"
CudaGraphs = Annotated[
    bool | None, _switch("cuda-graphs", "On a GPU, launch a step's kernels as one graph.", _IF_IT_WORKS)
]
Overlap = Annotated[
    bool | None, _switch("overlap", "On a GPU, launch a step before the last one has been settled.", _IF_IT_WORKS)
]
OverlappedAllReduce = Annotated[
    bool, _switch("overlapped-all-reduce", "With --tp, sum half of the rows while the other half are computed.")
]
