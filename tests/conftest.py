import os

# Two test processes share two cores, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A folder with a tiny random Llama and its tokenizer."""
    from .support.tiny import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def threads(request):
    """Gives torch the count that it is parametrised with."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def cuda():
    """A pretend card, on which the package's real CUDA branches run."""
    from .support.pretend_device import pretend_device

    with pretend_device("cuda") as device:
        yield device


@pytest.fixture
def trusted_cuda(cuda, monkeypatch):
    """The same, but the speed-ups are switched on without their self-check, which is slow there."""
    monkeypatch.setattr("rlhf_reinforce.engine.cuda.speed_ups._check_results", lambda *_: None)
    return cuda
