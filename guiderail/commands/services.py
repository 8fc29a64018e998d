"""`guiderail serve`, `compiler` and `decode`: the commands that start the services."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import typer

from guiderail.commands import flags, supervisor
from guiderail.commands.common import fail, needing_extra, reporting_errors
from guiderail.commands.lora_flags import LoraFlags
from guiderail.commands.model_flags import ModelFlags

if TYPE_CHECKING:
    from decode_service.servers.settings import ServiceConfig
    from guiderail_shared.http.access import Access

_Command = TypeVar("_Command", bound=Callable[..., object])


class CommonFlags(NamedTuple):
    """The flags that both services take."""

    host: flags.Host = flags.HOST
    link: flags.Link = flags.LINK
    data_dir: flags.DataDir = flags.DATA_DIR
    drain_seconds: flags.DrainSeconds = 30
    api_key: flags.ApiKeys = None
    register_key: flags.RegisterKeys = None
    link_key: flags.LinkKey = None
    allowed_hosts: flags.AllowedHosts = None
    allow_unauthenticated: flags.AllowUnauthenticated = False

    @classmethod
    def among(cls, options: dict[str, Any]) -> "CommonFlags":
        return cls(**{name: options[name] for name in cls._fields if name in options})

    def access(self, origins: list[str] | None = None) -> "Access":
        from guiderail_shared.http.access import Access

        return Access(self.api_key or (), self.register_key or (), origins or (), self.allowed_hosts or ())

    def check_host(self) -> None:
        """Exit if HTTP would listen beyond loopback without keys, unless that was allowed."""
        self._check_exposure(self.host, self.api_key or self.register_key, "--api-key or --register-key")

    def check_link(self) -> None:
        """Exit if the link would listen beyond loopback without a key, unless that was allowed."""
        if self.link.startswith("tcp://"):
            self._check_exposure(self.link.removeprefix("tcp://").rpartition(":")[0], self.link_key, "--link-key")

    def _check_exposure(self, host: str, keys: object, flag: str) -> None:
        from guiderail_shared.http.access import is_loopback

        if not (is_loopback(host) or keys or self.allow_unauthenticated):
            fail(f"listening on {host or 'every address'} needs {flag}, or else --allow-unauthenticated")


def with_flags_of(*others: Callable[..., object], but: tuple[str, ...] = ()) -> Callable[[_Command], _Command]:
    """Add the flags of others to a command's signature, where Typer reads them. They arrive in its `**` parameter."""

    def extend(command: _Command) -> _Command:
        found = dict(inspect.signature(command).parameters)
        for other in others:
            found |= inspect.signature(other).parameters
        kept = [one for name, one in found.items() if one.kind is not one.VAR_KEYWORD and name not in but]
        command.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
        return command

    return extend


@with_flags_of(CommonFlags)
def compiler(
    registry_port: flags.RegistryPort = 8081,
    database_url: flags.DatabaseUrl = None,
    compile_workers: flags.CompileWorkers = 4,
    inference_url: flags.InferenceUrl = None,
    **options: Any,
) -> None:
    """Start the compiler service: the registry, and the link that decoders connect to."""
    with _service("compiler"):
        from compiler_service.service import compiler_service
        from guiderail_shared.http import serving

        common = CommonFlags(**options)
        common.check_host()
        common.check_link()
        service = compiler_service(
            data_dir=common.data_dir,
            link=common.link,
            link_key=common.link_key,
            database_url=database_url,
            workers=compile_workers,
            access=common.access(),
            inference_url=inference_url,
        )
        serving.run("the registry", service, serving.bind_port(common.host, registry_port), common.drain_seconds)


@with_flags_of(ModelFlags, LoraFlags, CommonFlags)
def decoder_config(
    api_server_count: flags.ApiServerCount = 1,
    allowed_origins: flags.AllowedOrigins = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_queued: flags.MaxNumQueued = 2048,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    kv_cache_memory_bytes: flags.KvCacheMemoryBytes = None,
    gpu_memory_utilization: flags.GpuMemoryUtilization = 0.9,
    grammar_cache_bytes: flags.GrammarCacheBytes = 512 << 20,
    whitespace: flags.Whitespace = "flexible",
    key_order: flags.KeyOrder = "auto",
    extra_keys: flags.ExtraKeys = "auto",
    kernels: flags.Kernels = "auto",
    dtype: flags.Dtype = "auto",
    cpu_matmul: flags.CpuMatmul = "auto",
    kv_cache_dtype: flags.KvCacheDtype = "auto",
    tp: flags.TensorParallelSize = 1,
    enable_prefix_caching: flags.PrefixCaching = True,
    enable_shared_attention: flags.SharedAttention = True,
    enable_jump_forward: flags.JumpForward = True,
    enable_drafts: flags.Drafts = True,
    enable_cuda_graphs: flags.CudaGraphs = None,
    enable_overlap: flags.Overlap = None,
    enable_overlapped_all_reduce: flags.OverlappedAllReduce = False,
    **options: Any,
) -> "ServiceConfig":
    """Turn a decoder's flags into its configuration."""
    model = ModelFlags(**{name: options.pop(name) for name in ModelFlags._fields})
    lora = LoraFlags(**{name: options.pop(name) for name in LoraFlags._fields})
    common, model_options = CommonFlags(**options), model.options()
    lora_config = lora.config(common.data_dir, has_register_key=bool(common.register_key))
    named = {"cuda_graphs": enable_cuda_graphs, "overlap": enable_overlap, "lora": lora.enable_lora}
    from decode_service.config import CapacityConfig, FeatureConfig, HardwareConfig
    from decode_service.servers.settings import ServiceConfig
    from guiderail_shared.grammar.source import CompileOptions

    return ServiceConfig(
        model=model.model,
        names=model.names(),
        model_options=model_options,
        template=model.template_options(),
        limits=CapacityConfig(
            max_model_len=model.context,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            gpu_memory_utilization=gpu_memory_utilization,
            grammar_cache_bytes=grammar_cache_bytes,
        ),
        hardware=HardwareConfig(kernels, dtype, tp, cpu_matmul, kv_cache_dtype),
        features=FeatureConfig(
            prefix_caching=enable_prefix_caching,
            shared_attention=enable_shared_attention,
            jump_forward=enable_jump_forward,
            drafts=enable_drafts,
            cuda_graphs=enable_cuda_graphs is not False,
            overlap=enable_overlap is not False,
            overlapped_all_reduce=enable_overlapped_all_reduce,
        ),
        required=frozenset(feature for feature, is_named in named.items() if is_named),
        data_dir=common.data_dir,
        link=common.link,
        max_num_queued=max_num_queued,
        lora=lora_config,
        link_key=common.link_key,
        api_server_count=api_server_count,
        access=common.access(allowed_origins),
        style=CompileOptions(whitespace=whitespace, key_order=key_order, extra_keys=extra_keys, is_served=True),
    )


@with_flags_of(decoder_config)
def decode(
    config: flags.Config = None,  # `ServiceCommand` has read it.
    port: flags.Port = 8000,
    **options: Any,
) -> None:
    """Start the decode service: the model and the OpenAI-compatible API."""
    with _service("serve"):
        from guiderail_shared.http import serving

        common = CommonFlags.among(options)
        common.check_host()
        bound = serving.bind_port(common.host, port)  # Before the slow imports.
        settings = replace(decoder_config(**options), address=f"{common.host}:{bound.getsockname()[1]}")
        from decode_service.service import decode_service

        serving.run("the inference API", decode_service(settings), bound, common.drain_seconds)


@with_flags_of(decode, compiler, but=("link", "link_key"))  # It picks the link itself.
def serve(**options: Any) -> None:
    """Start the compiler and a decoder, as two processes."""
    with _service("serve"):
        from guiderail_shared.http import serving

        if options["port"] == options["registry_port"] != 0:
            fail(f"--port and --registry-port are both {options['port']}")
        common = CommonFlags.among(options)
        common.check_host()
        host = common.host
        with (
            serving.bind_port(host, options["port"]) as one,
            serving.bind_port(host, options["registry_port"]) as other,
        ):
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
    raise typer.Exit(supervisor.run(settings, common.drain_seconds))


@contextmanager
def _service(extra: str) -> Iterator[None]:
    """Set up logging, and turn a failure to start into one line."""
    supervisor.end_with_supervisor()
    with needing_extra(extra), reporting_errors():
        from guiderail_shared.runtime.errors import StartupError
        from guiderail_shared.runtime.logs import start_logging

        start_logging()
        try:
            yield
        except StartupError as error:
            fail(str(error))
