import pytest
import scipy.linalg  # noqa: F401 (It loads the second BLAS.)
import threadpoolctl

from ppl.runtime.blas import one_blas_thread


def thread_counts():
    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


def test_the_limit_lasts_until_the_last_of_two_overlapping_blocks_ends():
    with threadpoolctl.threadpool_limits(2, "blas"):
        if thread_counts() != {2}:
            pytest.skip("This BLAS has no threads to control.")
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert thread_counts() == {1}
        second.__exit__(ValueError, ValueError(), None)
        assert thread_counts() == {2}
