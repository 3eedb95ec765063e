"""Where a checkpoint comes from, outside the cluster."""

from flashover.checkpoint import hub
from flashover.checkpoint.gguf.finding import split_location
from flashover_operator.jobs.download import Origin


def quant_of(name: str) -> str:
    """Return what chooses among GGUF models, as in `owner/name:QUANT`, or nothing."""
    return split_location(name)[1] if name.startswith("s3://") else name.partition(":")[2]


def find(name: str, revision: str | None, endpoint: str | None = None, region: str | None = None) -> Origin:
    """Without a revision, it is the files as they are now."""
    if not name.startswith("s3://"):
        return hub.at_revision(name.partition(":")[0], revision)
    from flashover_operator.jobs.s3 import Bucket  # botocore is slow to import

    bucket = Bucket(name, endpoint, region)
    return bucket.pinned_to(revision) if revision else bucket
