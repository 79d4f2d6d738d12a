import pytest

import points_jax as pj
from tests import cases
from tests.cases import NODE_COUNT, mask_rows

EMBEDDINGS, TRUTH, CLUSTERS = cases.make_clustered_data(0, NODE_COUNT + 200)
OLD, NEW, KNOWN = slice(NODE_COUNT), slice(NODE_COUNT, None), cases.make_alternating_mask()


@pytest.fixture(scope="session", params=["auto", "light"])
def fitted(request):
    return pj.fuse(EMBEDDINGS[OLD], mask_rows(TRUTH[OLD], KNOWN), method=request.param)
