"""What a user writes in a ModelDeployment. The CRD is generated from these models."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from flashover.spec.settings import MEDIA_DOMAIN, MOST_DRAFTS
from flashover_operator.api.model import Count, Model, Name, Size, Toleration, rules
from flashover_operator.api.names import Object, digest

MOST_STAGES = 16
_Path = Annotated[str, Field(min_length=1, max_length=1024)]
_HostPath = Annotated[str, Field(pattern=r"^/", max_length=1024)]
_Url = Annotated[str, Field(pattern=r"^https?://[^\s/]+(/\S*)?$", max_length=500)]
_OPEN: Any = {"x-kubernetes-preserve-unknown-fields": True}


def _count(*fields: str) -> str:
    return f"[{', '.join(f'has(self.{field})' for field in fields)}].filter(x, x).size()"


def _stays_inside(field: str) -> tuple[str, str]:
    return f"!has(self.{field}) || !self.{field}.matches('(^|/)[.][.](/|$)')", f"{field} may not contain '..'."


class SecretKey(Model):
    name: Name
    key: Annotated[str, Field(pattern=r"^[-._a-zA-Z0-9]+$", max_length=253)]


class Storage(Model):
    """The claims that the operator makes for a download: one on each node that runs a stage."""

    storage_class_name: Name | None = None
    """Left out, the chart's `storageClassName`, and then the cluster's default."""
    size: Size | None = None
    """Left out, the checkpoint's size and a margin."""
    retain: bool = False
    """Keep the claims when the resource is deleted. A new one of the same name takes them over."""


class S3(Model):
    """A folder in S3, or in storage that speaks its protocol."""

    url: Annotated[str, Field(pattern=r"^s3://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?$", max_length=1024)]
    """As s3://BUCKET/FOLDER. It may end in :QUANT or in a .gguf file's name."""
    endpoint: _Url | None = None
    """The store's URL. Left out, AWS."""
    region: Annotated[str, Field(pattern=r"^[-A-Za-z0-9]+$", max_length=63)] | None = None
    credentials_secret: Name | None = None
    """A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Left out, the pod's own identity, or else none."""


class Source(Model):
    """Where the checkpoint comes from."""

    model_config = rules(
        (
            f"{_count('huggingFace', 's3', 'claimName', 'claimNames', 'hostPath', 'demo')} == 1",
            "Set exactly one of huggingFace, s3, claimName, claimNames, hostPath and demo.",
        ),
        ("!has(self.demo) || self.demo", "demo can only be true. Remove it to use another source."),
        (
            f"has(self.huggingFace) || {_count('tokenSecret', 'mirror')} == 0",
            "tokenSecret and mirror go only with huggingFace.",
        ),
        (
            f"has(self.huggingFace) || has(self.s3) || {_count('revision', 'storage')} == 0",
            "revision and storage go only with huggingFace or s3.",
        ),
        (
            "!has(self.path) || (has(self.claimName) || has(self.claimNames)) && !self.path.startsWith('/')",
            "path is a relative path inside claimName or claimNames. For a folder on the nodes, use hostPath.",
        ),
        _stays_inside("path"),
        _stays_inside("hostPath"),
    )

    hugging_face: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*(:\w[\w./-]*)?$", max_length=200)] | None = None
    """A repository, as owner/name, or one of its GGUF quants, as owner/name:QUANT."""
    s3: S3 | None = None
    revision: Annotated[str, Field(pattern=r"^\w[\w./-]*$", max_length=200)] | None = None
    """A branch, tag or commit. It is pinned to a commit once, and stays there until this field changes.
    With s3 it is any label, and a new one takes the files as they are then."""
    token_secret: SecretKey | None = None
    mirror: _Url | None = None
    """A URL to use instead of huggingface.co."""
    storage: Storage | None = None
    claim_name: Name | None = None
    """One claim for all stages."""
    claim_names: Annotated[list[Name], Field(min_length=1, max_length=MOST_STAGES)] | None = None
    """A claim for each entry of `stages`, each with the whole checkpoint."""
    path: _Path | None = None
    """The checkpoint's folder, FOLDER:QUANT or .gguf file inside the claim."""
    host_path: _HostPath | None = None
    """The checkpoint's folder, FOLDER:QUANT or .gguf file on every node. The namespace must allow host paths."""
    demo: bool | None = None

    @property
    def identity(self) -> str:
        """Equal for two sources that name the same files, however those are reached or stored."""
        named = {key: value for key, value in self.dump().items() if key not in ("tokenSecret", "mirror", "storage")}
        return digest(named | ({"s3": [self.s3.url, self.s3.endpoint]} if self.s3 else {}))

    @property
    def remote(self) -> str | None:
        """The repository or the folder in S3, if the files are to be downloaded."""
        return self.s3.url if self.s3 else self.hugging_face

    def claim(self, stage: int) -> str | None:
        return self.claim_names[stage] if self.claim_names else self.claim_name


class Stage(Model):
    """One pod. If its cards cannot work as one stage, the engine makes several of them."""

    node_type: Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=63)]
    gpus: Annotated[int, Field(ge=1, le=64)] | None = None
    """Left out, one. A node type with several kinds of card gives all of them."""


Domain = Annotated[str, Field(max_length=253, pattern=f"^({MEDIA_DOMAIN})$")]


class MediaCounts(Model):
    """The most of each in one request."""

    image: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    video: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None


class Engine(Model):
    """The flags of `flashover serve`. What is left out is computed."""

    model_config = rules(
        (
            "!has(self.maxNumSeqs) || !has(self.maxNumBatchedTokens) || self.maxNumSeqs <= self.maxNumBatchedTokens",
            "maxNumBatchedTokens must be at least maxNumSeqs.",
        )
    )

    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = None
    dense_dtype: Literal["auto", "int8"] | None = None
    kv_cache_dtype: Literal["auto", "int8"] | None = None
    max_model_len: Annotated[int, Field(ge=2, le=2**31 - 1)] | None = None
    max_num_seqs: Count | None = None
    max_num_batched_tokens: Count | None = None
    gpu_memory_utilization: Annotated[float, Field(ge=0.01, le=1)] | None = None
    kv_cache_memory_bytes: Size | None = None
    stage_layers: Annotated[list[Count], Field(min_length=1, max_length=64)] | None = None
    ple_device_memory: Size | None = None
    ple_host_memory: Size | None = None
    expert_device_memory: Size | None = None
    expert_host_memory: Size | None = None
    snapshot_host_memory: Size | None = None
    prefix_cache_size: Size | None = None
    """Keep up to this much of what users wrote on the cache volume, so that their prefixes outlive a restart."""
    speculative_tokens: Annotated[int, Field(ge=0, le=MOST_DRAFTS)] | None = None
    draft_vocabulary: Annotated[int, Field(ge=1, le=2**31 - 1)] | None = None
    enable_prefix_caching: bool | None = None
    kernels: Literal["auto", "v100", "rtx"] | None = None
    language_model_only: bool | None = None
    max_image_tokens: Annotated[int, Field(ge=1, le=16384)] | None = None
    limit_mm_per_prompt: MediaCounts | None = None
    allowed_media_domains: Annotated[list[Domain], Field(max_length=64)] | None = None
    hf_overrides: Object | None = None
    served_model_name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Left out, the Hugging Face name, `demo`, or the resource's name."""
    chat_template: Annotated[str, Field(min_length=1, max_length=30_000)] | None = None
    """The template's text."""
    drain_timeout: Annotated[int, Field(ge=0, le=86_400)] = 300
    """Seconds that open requests get once a pod is told to stop."""


class Cache(Model):
    """Where compiled kernels are kept. Left out, each node gets a claim that outlasts the resource."""

    model_config = rules(
        (
            f"{_count('claimName', 'hostPath')} + ({_count('storageClassName', 'size', 'retain')} > 0 ? 1 : 0) <= 1",
            "Set claimName, or hostPath, or else any of storageClassName, size and retain.",
        ),
        _stays_inside("hostPath"),
    )

    storage_class_name: Name | None = None
    size: Size = "4Gi"
    retain: bool = True
    """Keep the claims when the resource is deleted. A new one of the same name takes them over."""
    claim_name: Name | None = None
    """One claim for all stages."""
    host_path: _HostPath | None = None
    """A folder on every node that user 65532 can write. The namespace must allow host paths."""


class Variable(Model):
    model_config = rules((f"{_count('value', 'valueFrom')} <= 1", "Set value or valueFrom, and not both."))

    name: Annotated[str, Field(pattern=r"^[A-Za-z_][-A-Za-z0-9_.]*$", max_length=253)]
    value: str | None = None
    """Taken as it is: `$(NAME)` is not expanded."""
    value_from: Object | None = None


class PodMetadata(Model):
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class Container(Model):
    model_config = ConfigDict(extra="allow", json_schema_extra=_OPEN)

    name: Name
    """`engine`, or a new name for a sidecar."""
    args: list[str] | None = None
    resources: Object | None = None
    volume_mounts: list[Object] | None = None


class PodSpec(Model):
    """Any field of a pod's spec. The operator alone chooses the node, the host name and the restart policy."""

    model_config = ConfigDict(extra="allow", json_schema_extra=_OPEN)

    containers: list[Container] | None = None
    init_containers: list[Container] | None = None
    volumes: list[Object] | None = None
    affinity: Object | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[Toleration] | None = None


class PodOverrides(Model):
    """Merged into each pod. Entries of a list are merged by `name`, and added if theirs is new."""

    metadata: PodMetadata = Field(default_factory=PodMetadata)
    spec: PodSpec = Field(default_factory=PodSpec)


class InferencePool(Model):
    """A pool of the replicas, with the resource's name. It needs the Gateway API's inference extension."""

    endpoint_picker: Annotated[str, Field(pattern=r"^[a-z]([-a-z0-9]*[a-z0-9])?$", max_length=63)] | None = None
    """The Service of the pool's endpoint picker. Left out, NAME-epp, as the extension's chart names it."""
    port: Annotated[int, Field(ge=1, le=65535)] = 9002
    """Of that Service. Left out, 9002."""
    failure_mode: Literal["FailOpen", "FailClose"] = "FailOpen"
    """While the picker is away, FailOpen, which is the default, lets the gateway choose. FailClose refuses requests."""


class Service(Model):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    annotations: dict[str, str] = Field(default_factory=dict)
    router: Literal["Auto", "Always", "Never"] = "Auto"
    """Whether routers send each turn of a conversation to the replica that has its prefix. Auto, which is the default,
    has them for several replicas, unless a quota or a network policy of yours is in the way."""
    inference_pool: InferencePool | None = None


class Rollout(Model):
    """How replicas are replaced. A change here restarts nothing."""

    strategy: Literal["Auto", "Surge", "Replace"] = "Auto"
    """Surge stops a replica only once its successor serves, and waits for spare GPUs. Replace takes no spare ones.
    Auto, which is the default, surges where it can."""
    unchecked: Literal["Wait", "Proceed"] = "Wait"
    """What happens when a replica must stop first, and something in its successor cannot be checked beforehand.
    Wait, which is the default, leaves it serving and says why. Proceed accepts the risk of an outage."""
    retry: Annotated[int, Field(ge=0, le=2**31 - 1)] = 0
    """Change it to try a spec again after it was rolled back."""


class Spec(Model):
    model_config = rules(
        (
            "!has(self.model.claimNames) || has(self.stages) && self.stages.size() == self.model.claimNames.size()",
            "model.claimNames needs one claim for each entry of stages.",
        )
    )

    model: Source
    stages: Annotated[list[Stage], Field(min_length=1, max_length=MOST_STAGES)] | None = None
    """Left out, the operator chooses from free capacity, for each replica by itself."""
    replicas: Annotated[int, Field(ge=0, le=64)] = 1
    engine: Engine = Field(default_factory=Engine)
    api_key_secret: SecretKey | None = None
    cache: Cache = Field(default_factory=Cache)
    env: Annotated[list[Variable], Field(max_length=100)] = Field(default_factory=list)
    """For the engines and the jobs."""
    pod_overrides: PodOverrides = Field(default_factory=PodOverrides)
    service: Service = Field(default_factory=Service)
    rollout: Rollout = Field(default_factory=Rollout)
    progress_deadline_seconds: Count = 900
    """A start that shows no progress for this long is given up."""


def rolled_out(raw_spec: Object) -> Object:
    """The part of a spec whose change needs a rollout."""
    in_place = ("replicas", "service", "rollout", "progressDeadlineSeconds")
    return {key: value for key, value in raw_spec.items() if key not in in_place}


def intent(raw_spec: Object) -> str:
    """A digest of the user's own words, so that a new operator's defaults never change it."""
    return digest(rolled_out(raw_spec))
