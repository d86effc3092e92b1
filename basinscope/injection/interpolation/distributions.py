"""Next-token distributions of many requests, and the total variation distances between them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched

import numpy as np

from basinscope.injection.session import InjectionSession
from basinscope.model.requests import Request

_REQUESTS_PER_BATCH = 128


def iterate_distributions(
    session: InjectionSession, requests: Iterable[Request], progress_callback: Callable[[int], None] | None = None
) -> Iterator[np.ndarray]:
    """Yield `[batch, vocabulary]` probabilities of `requests`, which must set `logits`. One batch is in memory."""
    from scipy.special import softmax

    for batch in batched(requests, _REQUESTS_PER_BATCH, strict=False):
        responses = session.model.engine.run(batch, progress_callback)
        yield softmax(np.array([response.logits for response in responses], dtype=np.float64), axis=1)


def compute_distributions(session: InjectionSession, requests: Iterable[Request]) -> np.ndarray:
    return np.concatenate(list(iterate_distributions(session, requests)))


def compute_total_variations(distributions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return `[distributions, others]`."""
    from scipy.spatial.distance import cdist

    # SciPy's inner loop is over the second argument, which should be the smaller one, to stay in the CPU's cache.
    return cdist(others, distributions, "cityblock").T / 2
