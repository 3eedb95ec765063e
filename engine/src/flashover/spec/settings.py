"""What a user may choose. Each setting is declared here once, and its checks and its flag follow from that.

A default of `None` means that the value is computed from the checkpoint and the hardware.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from flashover.spec.errors import SettingsError
from flashover.spec.kinds import (
    Amount,
    Bytes,
    Choice,
    Context,
    Kind,
    MediaCounts,
    Names,
    Object,
    PerStage,
    Switch,
    Text,
    Tokens,
    Whole,
    Words,
)
from flashover.spec.naming import setting

MOST_DRAFTS = 7
STORAGE_TYPES = ("auto", "int8")  # auto follows the activations
KERNEL_SETS = ("auto", "v100", "rtx")
MEDIA_DOMAIN = r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:]+\]"

_FILE = Text("a file's path")
_STORAGE = Choice(STORAGE_TYPES, note=". int8 is the 8-bit type on every card")


@dataclass(frozen=True)
class Declaration:
    kind: Kind
    help: str
    short: str = ""  # a second flag, such as -tp
    local: bool = False  # each node may have its own value
    secret: bool = False  # its value is never shown


def _setting(default: Any, kind: Kind, help: str, **more: Any) -> Any:
    declaration = Declaration(kind, help, **more)
    hashed = not isinstance(kind, Object)  # a dict has no hash
    return field(default=default, repr=not declaration.secret, hash=hashed, metadata={Declaration: declaration})


def declarations(group: Any) -> dict[str, Declaration]:
    """Return those of one of the three classes below, by name."""
    return {each.name: each.metadata[Declaration] for each in fields(group)}


def _settle(group: Any) -> None:
    """Check each value against its declaration, and store it in its one form."""
    for name, declaration in declarations(group).items():
        if (value := getattr(group, name)) is None and getattr(type(group), name) is None:
            continue
        try:
            settled = declaration.kind.settle(value)
        except SettingsError as error:
            raise SettingsError(f"{setting(name)}: {error}") from None
        if settled is None:
            shown = "empty" if declaration.secret else repr(value)
            raise SettingsError(f"{name} is {shown}, but must be {declaration.kind.expected}.")
        object.__setattr__(group, name, settled)


@dataclass(frozen=True)
class HubOptions:
    """Which commit of a model on Hugging Face is meant, and where it is kept. The defaults are the library's."""

    revision: str | None = None
    download_dir: str | None = None


NEWEST = HubOptions()


@dataclass(frozen=True)
class Settings:
    """The engine's. `Engine` has a keyword for each, and the operator's resource a field for most."""

    model: str = _setting(
        "demo",
        Text("a folder, a .gguf file, a Hugging Face name, 'demo' or 'synthetic:FORMAT'"),
        "A folder, a .gguf file, a Hugging Face name with or without :QUANT, demo, or synthetic:FORMAT.",
        local=True,
    )
    device: str = _setting(
        "auto", Text("auto, cpu, cuda or cuda:N", r"auto|cpu|cuda(:[0-9]+)?"), "auto, cpu, cuda or cuda:N.", local=True
    )
    dtype: str = _setting(
        "auto",
        Choice(("auto", "bfloat16", "float16", "float32"), {"half": "float16", "float": "float32"}),
        "Of the activations: auto, bfloat16, float16 or float32.",
    )
    max_model_len: int | None = _setting(None, Context(2), "The longest prompt plus answer, or auto.")
    max_num_seqs: int | None = _setting(None, Whole(1), "The most sequences that run at once.")
    max_num_batched_tokens: int | None = _setting(None, Tokens(1), "The most tokens in one step.")
    gpu_memory_utilization: float | None = _setting(
        None, Amount("a share of the card's memory", 1, zero=False), "The share of the card's memory to use."
    )
    kv_cache_memory_bytes: int | None = _setting(None, Bytes(1), "Memory for attention keys.")
    tensor_parallel_size: int | tuple[int, ...] | None = _setting(
        None, PerStage("ranks", one_for_all=True), "Ranks in every stage, or in each: 2,1.", short="-tp"
    )
    pipeline_parallel_size: int | None = _setting(None, Whole(1), "The number of stages.", short="-pp")
    stage_layers: tuple[int, ...] | None = _setting(None, PerStage("layers"), "Layers in each stage: 20,28.")
    ple_device_memory: int | None = _setting(None, Bytes(0), "Memory for the PLE table on each card of its stage.")
    ple_host_memory: int | None = _setting(None, Bytes(0), "Pinned memory for the PLE table. The rest stays in files.")
    expert_device_memory: int | None = _setting(None, Bytes(0), "Memory for routed experts on each card.")
    expert_host_memory: int | None = _setting(
        None, Bytes(0), "Pinned memory for experts that leave a card, on each node. The rest stay in files."
    )
    speculative_tokens: int | None = _setting(
        None, Whole(0, MOST_DRAFTS), "The MTP layer's most drafts a round. 0 turns speculation off, lookups too."
    )
    enable_prefix_caching: bool = _setting(True, Switch(), "Reuse the work on a prompt's beginning.")
    snapshot_host_memory: int | None = _setting(None, Bytes(0), "Host memory for prefix reuse, on each node.")
    prefix_cache_dir: str | None = _setting(
        None,
        Text("a folder's path"),
        "Keep prefixes here too, across restarts. It stores what users wrote.",
        local=True,
    )
    prefix_cache_size: int | None = _setting(None, Bytes(1), "The most that this folder holds. Left out, 64Gi.")
    kernels: str = _setting("auto", Choice(KERNEL_SETS), "auto, or v100 or rtx to run those cards' kernels on another.")
    cache_dir: str | None = _setting(None, Text("a folder's path"), "Where compiled kernels are kept.", local=True)
    dense_dtype: str = _setting("auto", _STORAGE, "auto, or int8 to round the dense weights as they load.")
    kv_cache_dtype: str = _setting("auto", _STORAGE, "auto, or int8 to round attention's keys and values.")
    draft_vocabulary: int | None = _setting(None, Tokens(1), "Draft among this many common tokens, and those in use.")
    language_model_only: bool = _setting(False, Switch(), "Leave the vision tower out.")
    max_image_tokens: int | None = _setting(None, Whole(1, 16384), "A larger image is scaled down to this many tokens.")
    limit_mm_per_prompt: Mapping[str, int] | None = _setting(
        None, MediaCounts(), 'The most images and videos in a request, such as {"image": 4, "video": 0}.'
    )
    allowed_media_domains: tuple[str, ...] = _setting(
        (),
        Names(Text("names without a scheme or a port, such as example.com or *.example.com", MEDIA_DOMAIN)),
        "The hosts from which images and videos may be fetched.",
        local=True,
    )
    revision: str | None = _setting(
        None,
        Text("a branch, a tag or a commit", r"(?!.*\.\.)[^\s/\\]+(/[^\s/\\]+)*"),
        "The branch, tag or commit of a model on Hugging Face.",
        local=True,
    )
    download_dir: str | None = _setting(
        None, Text("a folder's path"), "Where models from Hugging Face are kept, if not in its cache.", local=True
    )

    def __post_init__(self) -> None:
        _settle(self)
        if all((self.limit_mm_per_prompt or {}).get(kind) == 0 for kind in ("image", "video")):
            object.__setattr__(self, "language_model_only", True)
        if self.max_num_seqs and self.max_num_batched_tokens and self.max_num_batched_tokens < self.max_num_seqs:
            raise SettingsError(
                f"max_num_batched_tokens ({self.max_num_batched_tokens:,}) is below max_num_seqs "
                f"({self.max_num_seqs:,}), and a step needs a token for every sequence. "
                "Raise the first or lower the second."
            )
        if self.prefix_cache_dir is not None and not self.enable_prefix_caching:
            raise SettingsError("prefix_cache_dir is set, but enable_prefix_caching is off. Leave one of them out.")
        if self.prefix_cache_size and self.prefix_cache_dir is None:
            raise SettingsError("prefix_cache_size limits the prefixes on disk. Set prefix_cache_dir too.")
        counts = {"pipeline_parallel_size": self.pipeline_parallel_size} if self.pipeline_parallel_size else {}
        for name in "tensor_parallel_size", "stage_layers":
            counts |= {name: len(value)} if isinstance(value := getattr(self, name), tuple) else {}
        if len(set(counts.values())) > 1:
            said = " and ".join(f"{count} by {name}" for name, count in counts.items())
            raise SettingsError(f"The number of stages is {said}. Make them agree.")

    @property
    def hub(self) -> HubOptions:
        return HubOptions(self.revision, self.download_dir and os.path.expanduser(self.download_dir))

    @property
    def shared_card(self) -> bool:
        """Whether `device` names one card, which all of a node's ranks then use."""
        return ":" in self.device


@dataclass(frozen=True)
class ServerSettings:
    host: str = _setting(
        "127.0.0.1",
        Text("an address, such as 127.0.0.1, or 0.0.0.0 for every interface"),
        "0.0.0.0 opens the server to other machines, and :: does so for IPv6 too.",
    )
    port: int = _setting(8000, Whole(0, 65535), "0 takes any free port.")
    served_model_name: tuple[str, ...] | None = _setting(
        None, Words(Text("the name that clients will ask for")), "The names that clients ask for, if not MODEL."
    )
    api_key: tuple[str, ...] | None = _setting(
        None,
        Words(Text("a key. Leave the setting out to serve without one", r"\s*\S.*")),
        "One of these is required of all but the probes and /metrics.",
        secret=True,
    )
    chat_template: str | None = _setting(
        None, Text("a Jinja file's path, or the template itself"), "A Jinja file to use instead of the checkpoint's."
    )
    drain_timeout: float = _setting(
        60.0, Amount("a number of seconds", 86400), "Seconds that open requests may go on after SIGTERM."
    )
    max_num_queued_seqs: int = _setting(1024, Whole(0), "How many sequences may wait, before a request gets a 429.")
    allowed_hosts: tuple[str, ...] = _setting(
        (),
        Names(
            Text(
                "names without a scheme or a port, such as llm.example.com or *.example.com, or * for any",
                r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*",
            )
        ),
        "Names that clients or a proxy may call the server by, with commas.",
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = _setting(
        None, Object(), "The template's variables, where a request does not set them."
    )
    generation_config: str = _setting(
        "auto",
        Text("auto, vllm or a folder"),
        "Whose generation_config.json gives the defaults for sampling: auto for MODEL's, vllm for none, or a folder's.",
    )
    override_generation_config: Mapping[str, Any] | None = _setting(None, Object(), "Changes to those defaults.")
    seed: int | None = _setting(None, Whole(0), "Gives requests without a seed the same ones after every start.")
    response_store_memory: int = _setting(128 << 20, Bytes(0), "Memory for stored Responses. 0 stores none.")
    root_path: str | None = _setting(
        None, Text("a path, such as /llm", r"[^\s?#:]*"), "The prefix under which a proxy offers the server."
    )
    allowed_origins: tuple[str, ...] = _setting(
        (),
        Names(
            Text(
                "origins with a scheme and no path, such as https://chat.example.com, or * for any",
                r"\*|[a-z][a-z0-9+.-]*://[^/*]+/?",
            )
        ),
        "Web pages from these origins may call the server.",
    )
    allowed_methods: tuple[str, ...] = _setting(
        ("*",), Names(Text("methods, or * for any", r"\*|[a-z]+")), "The methods that those pages may use."
    )
    allowed_headers: tuple[str, ...] = _setting(
        ("*",), Names(Text("names of headers, or * for any", r"\*|[a-z0-9_-]+")), "The headers that they may send."
    )
    allow_credentials: bool = _setting(False, Switch(), "Let them send cookies too.")
    ssl_certfile: str | None = _setting(None, _FILE, "Serve HTTPS with this chain of certificates, in PEM.")
    ssl_keyfile: str | None = _setting(None, _FILE, "Its private key, unless that is in the same file.")
    ssl_ca_certs: str | None = _setting(None, _FILE, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: int = _setting(0, Whole(0, 2), "A client's certificate is 0 not asked for, 1 optional, 2 required.")
    ssl_ciphers: str | None = _setting(None, Text("a list in OpenSSL's format"), "The ciphers for TLS 1.2.")

    def __post_init__(self) -> None:
        _settle(self)
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers):
            raise SettingsError("HTTPS needs --ssl-certfile. Give it, or leave out the other settings for SSL.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise SettingsError("Clients' certificates cannot be checked without --ssl-ca-certs. Give it.")


@dataclass(frozen=True)
class NodeSettings:
    """This host's place among several."""

    nnodes: int = _setting(1, Whole(1), "The number of hosts.")
    node_rank: int = _setting(0, Whole(0), "This host's number. Only 0 takes requests.")
    master_addr: str = _setting(
        "127.0.0.1",
        Text(
            "node 0's address or host name, without a port",
            r"(?!0\.0\.0\.0$)[A-Za-z0-9][A-Za-z0-9._-]*|(?!::$)([0-9A-Fa-f]{0,4}:){2,7}[0-9A-Fa-f]{0,4}",
        ),
        "Node 0's address.",
    )
    master_port: int = _setting(29501, Whole(1, 65535), "Where node 0 waits for the others.")
    link_secret_file: str | None = _setting(None, Text("a file's path"), "A file with the secret that all nodes share.")

    def __post_init__(self) -> None:
        _settle(self)
        if self.node_rank >= self.nnodes:
            raise SettingsError(f"node_rank is {self.node_rank}, but must be below nnodes ({self.nnodes}).")
        if self.nnodes > 1 and not self.link_secret_file:
            raise SettingsError(
                "Several nodes need --link-secret-file. "
                "Make one with `openssl rand -hex 32`, and give every node the same file."
            )


ALONE = NodeSettings()
