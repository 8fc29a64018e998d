"""The flags of `vllm serve` that are not Guiderail's own: what each stands for, or why it does nothing or is refused.

A switch has the value `true`, or `false` in its `--no-` form. A name with a dot is a key of a flag that takes JSON.
"""

from typing import NamedTuple


class VllmOnlyFlag(NamedTuple):
    """A flag that changes nothing here, and is refused unless its value matches the regex `harmless`."""

    reason: str
    harmless: str
    is_switch: bool = False


def _flags(reason: str, names: str, *, only: str = "(?s:.*)") -> dict[str, VllmOnlyFlag]:
    return dict.fromkeys(names.split(), VllmOnlyFlag(reason, only))


def _switches(reason: str, names: str, *, only: str = "true|false") -> dict[str, VllmOnlyFlag]:
    return dict.fromkeys(names.split(), VllmOnlyFlag(reason, only, is_switch=True))


def _lacking(reason: str, *, flags: str = "", switches: str = "") -> dict[str, VllmOnlyFlag]:
    return _flags(reason, flags, only="(?i:|none|null)") | _switches(reason, switches, only="false")


SHORT = {
    "-tp": "tp",
    "-asc": "api-server-count",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
    "-O": "optimization-level",
}

RENAMED = {
    "tensor-parallel-size": "tp",
    "device-memory-utilization": "gpu-memory-utilization",
    "max-num-scheduled-tokens": "max-num-batched-tokens",
    "max-num-queued-reqs": "max-num-queued",
    "shutdown-timeout": "drain-seconds",
    "rope-scaling": "hf-overrides.rope_scaling",
    "rope-theta": "hf-overrides.rope_theta",
    "structured-outputs-config.reasoning_parser": "reasoning-parser",
}

# A flag with one of its values, and Guiderail's own flag and value for that.
TRANSLATED = {
    ("enforce-eager", "true"): ("enable-cuda-graphs", "false"),
    ("async-scheduling", "false"): ("enable-overlap", "false"),
    ("disable-cascade-attn", "true"): ("enable-shared-attention", "false"),
    ("device", "cpu"): ("kernels", "numba"),
    ("device", "cuda"): ("kernels", "triton"),
    ("kv-cache-dtype", "fp8_e4m3"): ("kv-cache-dtype", "fp8"),
    ("dtype", "half"): ("dtype", "float16"),
    ("dtype", "float"): ("dtype", "float32"),
    ("structured-outputs-config.disable_any_whitespace", "true"): ("whitespace", "spaced"),
    ("structured-outputs-config.disable_additional_properties", "true"): ("extra-keys", "declared"),
}

_DEFAULT = "that is how Guiderail works by default"
_CALLS = "tools are always on, and every call is held to its tool's schema"
_THOUGHTS = "thoughts are split off whenever the tokenizer has marks for them, and the constraint starts afterwards"
_FILES = "Guiderail reads config.json and the safetensors files that go with it"
_ENGINE = "it tunes a part of vLLM's engine that Guiderail's does not have"
_DRAFTS = "drafts come from the grammar, the context and earlier replies, and never from a second model"
_TEXT = "only text is served"
_LOGS = "each request gets one line in the log, with no prompt or reply, and the figures are at /metrics"
_ALWAYS = "it is always on"
_GRAMMARS = "Guiderail has one grammar engine, its own"
_ONE_MACHINE = "a model is split only by --tp, on one machine; for more copies, put several decoders behind a router"
_CORS = "--allowed-origins is the only setting for other sites' pages"

VLLM_ONLY = {
    **_switches(_CALLS, "enable-auto-tool-choice"),
    **_flags(_CALLS, "tool-strict-level"),
    **_switches(_THOUGHTS, "enable-reasoning"),
    **_flags(_GRAMMARS, "guided-decoding-backend structured-outputs-config.backend"),
    **_switches(_GRAMMARS, "guided-decoding-disable-fallback structured-outputs-config.disable_fallback"),
    **_switches(
        _DEFAULT,
        """enforce-eager async-scheduling disable-cascade-attn structured-outputs-config.disable_any_whitespace
        structured-outputs-config.disable_additional_properties""",
    ),
    **_switches(_THOUGHTS, "structured-outputs-config.enable_in_reasoning", only="false"),
    **_switches("a checkpoint's own code is never run, and a model that needs it is refused", "trust-remote-code"),
    **_flags("a checkpoint's own code is never run", "code-revision"),
    **_flags("a request has a seed of its own, which is random unless it sends one", "seed"),
    **_flags("the device is a GPU if there is one, and otherwise the CPU", "device", only="auto"),
    **_flags("the tokenizer's files show its kind", "tokenizer-mode", only="auto|hf|slow|mistral"),
    **_flags(_FILES, "config-format", only="auto|hf|mistral"),
    **_flags(_FILES, "load-format", only="auto|hf|mistral|safetensors|fastsafetensors"),
    **_flags(
        _FILES,
        """ignore-patterns max-parallel-loading-workers model-loader-extra-config safetensors-load-strategy
        safetensors-prefetch-block-size safetensors-prefetch-num-threads""",
    ),
    **_flags("the architecture decides which code runs the model", "model-impl", only="auto|vllm|transformers"),
    **_flags("Guiderail only generates text", "runner task convert", only="auto|generate|none"),
    **_flags("a template gets each message as one string", "chat-template-content-format", only="auto|string"),
    **_flags("replies have the role assistant", "response-role", only="assistant"),
    **_flags("a request may ask for 20 at most", "max-logprobs", only="1?[0-9]|20"),
    **_flags("they are the model's own, before any mask or penalty", "logprobs-mode", only="raw_logprobs"),
    **_flags("requests have no priorities", "scheduling-policy", only="fcfs"),
    **_flags("weights stay on the device that computes", "cpu-offload-gb", only=r"0(\.0*)?"),
    **_flags("ranks are processes on one machine", "distributed-executor-backend", only="mp|uni"),
    **_flags(
        _ONE_MACHINE,
        """pipeline-parallel-size data-parallel-size data-parallel-size-local decode-context-parallel-size
        prefill-context-parallel-size nnodes""",
        only="1",
    ),
    **_flags(_DRAFTS, "spec-method speculative-config.method", only=r"ngram\w*|suffix"),
    **_flags(_DRAFTS, "spec-model speculative-model speculative-config.model", only=r"\[?ngram\]?|null"),
    **_flags(
        "the length of drafts is learned from the traffic",
        """spec-tokens num-speculative-tokens speculative-config.num_speculative_tokens
        speculative-config.prompt_lookup_min speculative-config.prompt_lookup_max""",
    ),
    **_flags(
        _ENGINE,
        """all2all-backend attention-backend attention-config block-size compilation-config
        cudagraph-capture-sizes distributed-timeout-seconds gdn-prefill-backend h11-max-header-count
        h11-max-incomplete-event-size kernel-config linear-backend long-prefill-token-threshold mamba-backend
        mamba-cache-dtype mamba-cache-mode mamba-ssm-cache-dtype max-cudagraph-capture-size max-long-partial-prefills
        max-num-partial-prefills max-seq-len-to-capture moe-backend num-scheduler-steps optimization-level
        performance-mode preemption-mode prefix-caching-hash-algo renderer-num-workers scheduler-delay-factor
        stream-interval swap-space tokenizer-pool-size""",
    ),
    **_switches(
        _ENGINE,
        """disable-custom-all-reduce disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
        enable-dbo enable-flashinfer-autotune numa-bind use-tqdm-on-load use-v2-block-manager""",
    ),
    **_switches(_ALWAYS, "enable-chunked-prefill enable-prompt-tokens-details enable-request-id-headers", only="true"),
    **_flags(
        _TEXT,
        """allowed-media-domains limit-mm-per-prompt media-io-kwargs mm-encoder-attn-backend mm-encoder-tp-mode
        mm-processor-cache-gb mm-processor-cache-type""",
    ),
    **_switches(_TEXT, "disable-chunked-mm-input disable-mm-preprocessor-cache language-model-only skip-mm-profiling"),
    **_flags(
        _LOGS,
        """disable-access-log-for-endpoints log-config-file log-level logging-config max-log-len
        show-hidden-metrics-for-version uvicorn-log-level""",
    ),
    **_switches(
        _LOGS,
        """aggregate-engine-logging cudagraph-metrics disable-log-requests disable-log-stats disable-uvicorn-access-log
        enable-log-requests enable-mfu-metrics enable-server-load-tracking kv-cache-metrics log-error-stack""",
    ),
    **_switches("there are no such pages; see /openapi.json", "disable-fastapi-docs enable-offline-docs"),
    **_flags(_CORS, "allowed-headers allowed-methods", only=r'\*|\[\s*"\*"\s*\]'),
    **_lacking(_CORS, switches="allow-credentials"),
    **_lacking(
        _LOGS, flags="collect-detailed-traces otlp-traces-endpoint profiler-config", switches="enable-log-outputs"
    ),
    **_lacking(_TEXT, flags="allowed-local-media-path mm-processor-kwargs", switches="enable-prompt-embeds"),
    **_lacking("--quantization has no further settings", flags="quantization-config"),
    **_lacking("keys and values in FP8 have no scales", switches="calculate-kv-scales"),
    **_flags("adapters that are not on the device wait in files, which the system caches", "max-cpu-loras"),
    **_flags("adapters have the precision of the model's activations", "lora-dtype", only="(?i:|auto|none|null)"),
    **_switches(_ENGINE, "fully-sharded-loras"),
    **_lacking(
        _ONE_MACHINE,
        flags="""data-parallel-address data-parallel-backend data-parallel-rank data-parallel-rpc-port
        data-parallel-start-rank master-addr master-port node-rank""",
        switches="data-parallel-external-lb data-parallel-hybrid-lb enable-eplb enable-expert-parallel headless",
    ),
    **_lacking("CUDA_VISIBLE_DEVICES chooses the cards", flags="device-ids"),
    **_lacking("config.json is read from the model's folder, and --hf-overrides changes it", flags="hf-config-path"),
    **_lacking("Guiderail only generates text", flags="pooler-config"),
    **_lacking("a request chooses that, with return_token_ids", switches="return-tokens-as-token-ids"),
    **_lacking("there is no such route", switches="enable-tokenizer-info-endpoint"),
    **_lacking(
        "a request that wants no tools in its prompt sends none", switches="exclude-tools-when-tool-choice-none"
    ),
    **_lacking(_THOUGHTS, flags="reasoning-config"),
    **_lacking(
        "the services speak plain HTTP on a port; put a proxy in front",
        flags="grpc-port root-path ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile uds",
        switches="enable-ssl-refresh grpc",
    ),
    **_lacking(
        "no plug-in is loaded",
        flags="""io-processor-plugin logits-processors middleware reasoning-parser-plugin scheduler-cls
        tool-parser-plugin tool-server worker-cls worker-extension-cls""",
    ),
    **_lacking(
        "the KV pool stays in one decoder",
        flags="kv-events-config kv-offloading-backend kv-offloading-size kv-transfer-config",
    ),
    **_lacking("the KV pool is sized by --kv-cache-memory-bytes", flags="num-gpu-blocks-override"),
    **_lacking("a request chooses that, in stream_options", switches="enable-force-include-usage"),
    **_lacking("a request cannot bring a template", switches="trust-request-chat-template"),
    **_lacking("a model is served as it was trained", switches="disable-sliding-window"),
    **_lacking("a decoder keeps its weights and its tokenizer", switches="enable-sleep-mode skip-tokenizer-init"),
}
