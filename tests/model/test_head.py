import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.comm.group import Group
from flashover.kernels.kernel_set import Kernels
from flashover.kernels.twins.dense import UNWANTED
from flashover.model.head import DraftHead, Head
from flashover.model.loading import Loader
from flashover.spec.settings import Settings
from flashover.weights import open_weights

DEMO = open_checkpoint("demo")


class OneOfSeveral(Group):
    def join_columns(self, own, out):
        """The other ranks' columns are NaN."""
        share = self.share(out.shape[1])
        out.fill_(torch.nan)[:, share.start : share.stop] = own
        return out


@pytest.mark.parametrize("dense_dtype", ["auto", "int8"])
@pytest.mark.parametrize("width, asked, common", [(1, 300, 300), (3, 500, 500), (4, 1, 4), (2, 5000, 1024)])
def test_the_ranks_share_a_draft_s_logits(width, asked, common, dense_dtype):
    torch.manual_seed(0)
    settings, source = (
        Settings(draft_vocabulary=asked, dense_dtype=dense_dtype),
        open_weights(DEMO, torch.device("cpu")),
    )

    def loader(group):
        return Loader(DEMO.census, source, torch.float32, Kernels(), None, group, settings, DEMO.special_tokens())

    x, seen, slots = torch.randn(2, 64), (torch.rand(3, 1024) < 0.1).int(), torch.tensor([2, 0], dtype=torch.int32)
    loaders = [loader(OneOfSeveral(rank, width)) for rank in range(width)]
    each = torch.stack([DraftHead(load, Head(load), False)(x, seen, slots, torch.empty(2, 1024)) for load in loaders])
    assert (each.isfinite().sum(0) == 1).all()
    kept = seen[slots] > 0
    kept[:, :common] = kept[:, 1011:] = True  # the demo's tokenizer adds its last 13 tokens
    torch.testing.assert_close(each.nansum(0), Head(loader(Group()))(x).masked_fill(~kept, UNWANTED))


@pytest.mark.parametrize("dense_dtype", ["auto", "int8"])
@pytest.mark.parametrize("width", [1, 3])
def test_a_copy_leaves_every_token_draftable_and_the_likeliest_exact(width, dense_dtype):
    torch.manual_seed(0)
    settings, source = Settings(dense_dtype=dense_dtype), open_weights(DEMO, torch.device("cpu"))
    whole, *loaders = (
        Loader(DEMO.census, source, torch.float32, Kernels(), None, group, settings)
        for group in (Group(), *(OneOfSeveral(rank, width) for rank in range(width)))
    )
    heads, x = [DraftHead(load, Head(load), True) for load in loaders], torch.randn(2, 64)
    found, exact = torch.stack([head(x, None, None, torch.empty(2, 1024)) for head in heads]).nansum(0), Head(whole)(x)
    assert sum(len(head.copy) for head in heads) == 1024
    torch.testing.assert_close(found.topk(20), exact.topk(20))
    assert (found - exact).abs().max() < 0.5 * exact.std()
