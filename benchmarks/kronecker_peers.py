"""Other libraries' Kronecker fits, each up to the point where it can give a variance.

None of them takes normalisation weights, so those are frozen for them. Each returns processor
seconds for all the rows, scaled from at most `rows` of them.
"""

import copy
import signal
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import L2


def cpu_timed(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def _scaled(fit, total, rows):
    """From two sizes, so that the decompositions count once."""
    if total <= rows:
        return cpu_timed(lambda: fit(total))[0]
    fit(50)
    first, second = (cpu_timed(lambda n=n: fit(n))[0] for n in (rows // 4, rows))
    return second + (second - first) / (rows - rows // 4) * (total - rows)


def _supported(model):
    model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)
        if isinstance(layer, nn.ReLU):
            layer.inplace = False
    return model


def laplace(model, x, y, test, rows, batch, inputs):
    """With its defaults. Also the seconds that it takes to predict one input."""
    from laplace import Laplace

    fits = []

    def fit(count):
        settings = {"prior_precision": len(y) * L2}
        fits[:] = [Laplace(_supported(model), "classification", "all", "kron", **settings)]
        fits[0].fit(DataLoader(TensorDataset(x[:count], y[:count]), batch))

    seconds = _scaled(fit, len(y), rows)
    predict = cpu_timed(lambda: fits[0](test[:inputs], pred_type="glm", link_approx="probit"))[0]
    return seconds, predict / inputs


def curvlinops(model, x, y, rows, batch):
    """Its quickest: one sampled label, no eigenvalue correction, and Cholesky's inverse."""
    from curvlinops import KFACInverseLinearOperator, KFACLinearOperator

    model = _supported(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def fit(count):
        data = list(zip(x[:count].split(batch), y[:count].split(batch), strict=True))
        settings = {"check_deterministic": False, "num_data": count}
        settings["num_per_example_loss_terms"] = 1
        factors = KFACLinearOperator(model, nn.CrossEntropyLoss(), weights, data, **settings)
        KFACInverseLinearOperator(factors, damping=L2**0.5) @ torch.ones(factors.shape[1])

    return _scaled(fit, len(y), rows)


def kronfluence(model, x, y, rows, batch, limit=45):
    """Its default, EKFAC, on all the rows. Stopped at `limit` seconds, which it then returns."""
    from kronfluence import Analyzer, FactorArguments, Task, prepare_model

    class Classifying(Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits = model(batch[0])
            labels = logits.detach().softmax(1).multinomial(1)[:, 0] if sample else batch[1]
            return nn.functional.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    def fit(count):
        task, data = Classifying(), TensorDataset(x[:count], y[:count])
        with tempfile.TemporaryDirectory() as folder:
            prepared = prepare_model(_supported(model), task)
            analyzer = Analyzer("fit", prepared, task, True, disable_tqdm=True, output_dir=folder)
            analyzer.fit_all_factors("fit", data, batch, factor_args=FactorArguments())

    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, limit)
    try:
        return _scaled(fit, len(y), rows)
    except TimeoutError:
        print(f"kronfluence was stopped after {limit} s")
        return limit
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
