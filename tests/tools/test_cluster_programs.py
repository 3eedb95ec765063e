import hashlib
import tarfile

import pytest

from tools import cluster_programs
from tools.cluster_programs import FetchError, Release, download, ensure


@pytest.fixture
def published(tmp_path):
    """A program, bare and in an archive, with checksums in the two forms that makers use."""
    (tmp_path / "helm").write_text("#!/bin/sh\n")
    with tarfile.open(tmp_path / "helm.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "helm", "linux-amd64/helm")
    bare, packed = (hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in ("helm", "helm.tar.gz"))
    (tmp_path / "alone").write_text(bare)
    (tmp_path / "listed").write_text(f"{bare}  other\n{packed}  helm.tar.gz\n")
    return lambda name, checksums: Release((tmp_path / name).as_uri(), (tmp_path / checksums).as_uri())


@pytest.mark.parametrize("name, checksums", [("helm", "alone"), ("helm.tar.gz", "listed")])
def test_without_micromamba_a_release_is_fetched_once(published, tmp_path, monkeypatch, name, checksums):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cluster_programs, "release", lambda _: published(name, checksums))
    program = ensure(("helm",), tmp_path / "programs") / "helm"
    assert program.read_text() == "#!/bin/sh\n" and program.stat().st_mode & 0o100
    (tmp_path / name).unlink()
    assert ensure(("helm",), tmp_path / "programs") == program.parent


@pytest.mark.parametrize("name, checksums", [("helm.tar.gz", "alone"), ("helm", "listed"), ("helm", "absent")])
def test_what_its_checksum_does_not_vouch_for_is_not_kept(published, tmp_path, name, checksums):
    with pytest.raises(FetchError):
        download(published(name, checksums), tmp_path / "bin" / "helm")
    assert not (tmp_path / "bin").exists()
