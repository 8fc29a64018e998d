"""`guiderail serve`, `compiler` and `decode`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from guiderail.commands import flags, supervisor
from guiderail.commands.common import fail, needing


def serve(**options: Any) -> None:
    """Start the compiler and a decoder, as two processes."""
    with _service("serve"):
        from shared import serving

        if options["port"] == options["registry_port"] != 0:
            fail(f"--port and --registry-port are both {options['port']}")
        host = str(options["host"])
        _check_exposure(host, options["api_key"] or options["register_key"], options["allow_unauthenticated"])
        with serving.claim(host, options["port"]) as one, serving.claim(host, options["registry_port"]) as other:
            port, registry_port = one.getsockname()[1], other.getsockname()[1]
    name = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    own = [f"http://{each}:{registry_port}" for each in dict.fromkeys(("127.0.0.1", "localhost", name))]
    options |= {
        "port": port,
        "registry_port": registry_port,
        "allowed_origins": [*own, *(options["allowed_origins"] or ())],
        "inference_url": options["inference_url"] or f"http://{name}:{port}",
    }
    texts = {name: " ".join(value) if isinstance(value, list) else value for name, value in options.items()}
    settings = {f"GUIDERAIL_{name.upper()}": str(value) for name, value in texts.items() if value is not None}
    raise typer.Exit(supervisor.run(settings, options["drain_seconds"]))


def compiler(
    host: flags.Host = flags.HOST,
    registry_port: flags.RegistryPort = 8081,
    link: flags.Link = flags.LINK,
    data_dir: flags.DataDir = flags.DATA_DIR,
    database_url: flags.DatabaseUrl = None,
    compile_workers: flags.CompileWorkers = 4,
    inference_url: flags.InferenceUrl = None,
    drain_seconds: flags.DrainSeconds = 30,
    api_key: flags.ApiKeys = None,
    register_key: flags.RegisterKeys = None,
    link_key: flags.LinkKey = None,
    allowed_hosts: flags.AllowedHosts = None,
    allow_unauthenticated: flags.AllowUnauthenticated = False,
) -> None:
    """Start the compiler service: the registry, and the link that decoders connect to."""
    with _service("compiler"):
        from compiler_service.service import compiler_service
        from shared import serving
        from shared.access import Access

        _check_exposure(host, api_key or register_key, allow_unauthenticated)
        if link.startswith("tcp://"):
            _check_exposure(
                link.removeprefix("tcp://").rpartition(":")[0], link_key, allow_unauthenticated, "--link-key"
            )
        service = compiler_service(
            data_dir=data_dir,
            link=link,
            link_key=link_key,
            database_url=database_url,
            workers=compile_workers,
            access=Access(api_key or (), register_key or (), (), allowed_hosts or ()),
            inference_url=inference_url,
        )
        serving.run("the registry", service, serving.claim(host, registry_port), drain_seconds)


def decode(
    model: flags.Model = "HuggingFaceTB/SmolLM2-360M-Instruct",
    host: flags.Host = flags.HOST,
    port: flags.Port = 8000,
    link: flags.Link = flags.LINK,
    data_dir: flags.DataDir = flags.DATA_DIR,
    drain_seconds: flags.DrainSeconds = 30,
    api_key: flags.ApiKeys = None,
    register_key: flags.RegisterKeys = None,
    link_key: flags.LinkKey = None,
    allowed_hosts: flags.AllowedHosts = None,
    allow_unauthenticated: flags.AllowUnauthenticated = False,
    allowed_origins: flags.AllowedOrigins = None,
    served_model_name: flags.ServedModelName = None,
    max_model_len: flags.MaxModelLen = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_queued: flags.MaxNumQueued = 2048,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    kv_cache_memory_bytes: flags.KvCacheMemoryBytes = None,
    gpu_memory_utilization: flags.GpuMemoryUtilization = 0.9,
    grammar_cache_bytes: flags.GrammarCacheBytes = 512 << 20,
    kernels: flags.Kernels = "auto",
    dtype: flags.Dtype = "auto",
    tp: flags.TensorParallelSize = 1,
    enable_prefix_caching: flags.PrefixCaching = True,
    enable_shared_attention: flags.SharedAttention = True,
    enable_jump_forward: flags.JumpForward = True,
    enable_drafts: flags.Drafts = True,
    enable_cuda_graphs: flags.CudaGraphs = True,
    enable_overlap: flags.Overlap = True,
    enable_overlapped_all_reduce: flags.OverlappedAllReduce = False,
) -> None:
    """Start the decode service: the model and the OpenAI-compatible API."""
    with _service("serve"):
        from shared import serving
        from shared.access import Access

        _check_exposure(host, api_key or register_key, allow_unauthenticated)
        claimed = serving.claim(host, port)
        from decode_service.engine.messages import Hardware, Limits, Mechanisms
        from decode_service.service import Settings, decode_service

        memory = kv_cache_memory_bytes, gpu_memory_utilization, grammar_cache_bytes
        limits = Limits(max_model_len, max_num_seqs, max_num_batched_tokens, *memory)
        on_any = enable_prefix_caching, enable_shared_attention, enable_jump_forward, enable_drafts
        mechanisms = Mechanisms(*on_any, enable_cuda_graphs, enable_overlap, enable_overlapped_all_reduce)
        engine = model, served_model_name, limits, Hardware(kernels, dtype, tp), mechanisms
        access = Access(api_key or (), register_key or (), allowed_origins or (), allowed_hosts or ())
        address = f"{host}:{claimed.getsockname()[1]}"
        settings = Settings(*engine, data_dir, link, max_num_queued, address, link_key, access)
        serving.run("the inference API", decode_service(settings), claimed, drain_seconds)


# `serve` has the flags of both services, except that it picks the link itself.
_both = {**inspect.signature(decode).parameters, **inspect.signature(compiler).parameters}
serve.__signature__ = inspect.Signature([flag for flag in _both.values() if not flag.name.startswith("link")])  # type: ignore[attr-defined]


@contextmanager
def _service(extra: str) -> Iterator[None]:
    """Set up logging, and turn a failure to start into one line."""
    supervisor.end_with_supervisor()
    with needing(extra):
        from shared.logs import start_logging
        from shared.serving import StartupError

        start_logging()
        try:
            yield
        except StartupError as error:
            fail(str(error))


def _check_exposure(host: str, keys: object, is_allowed: bool, flag: str = "--api-key or --register-key") -> None:
    from shared.access import is_loopback

    if not (is_loopback(host) or keys or is_allowed):
        fail(f"listening on {host or 'every address'} needs {flag}, or else --allow-unauthenticated")
