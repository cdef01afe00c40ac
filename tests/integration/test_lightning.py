"""`SplitOnOom` on modules as people write them, each against a plain run with no limit."""

import gc
import resource

import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from rank0util import BalancedBatchSampler, InexactSplitError
from rank0util.base.limits import process_memory
from rank0util.integrations.lightning import SplitOnOom
from tests.launch import fork_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def run_out(_=None):
    raise torch.OutOfMemoryError("CUDA out of memory.")


class Steps:
    """Logs in every usual way. Over `most` rows it fails as late as it can."""

    def __init__(self, most=99, width=8, middle=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.rest = nn.Linear(4, width), nn.Sequential(middle(), nn.Linear(width, 3))
        self.mean_loss, self.f1 = (
            torchmetrics.MeanMetric(),
            torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        )
        scores = [
            kind("multiclass", num_classes=3, average="macro")
            for kind in (torchmetrics.Precision, torchmetrics.Recall)
        ]
        self.scores = torchmetrics.MetricCollection(scores)
        self.most, self.kept, self.history = most, [], []

    def common(self, batch):
        x, y = batch
        hidden = self.first(x)
        if len(y) > self.most and hidden.requires_grad:
            hidden.register_hook(run_out)
        logits = self.rest(hidden).view(len(y), -1, 3).mean(1).to(self.first.weight.dtype)
        return logits, y, functional.cross_entropy(logits, y)

    def training_step(self, batch, index):
        logits, y, loss = self.common(batch)
        self.mean_loss(loss)
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        self.log("f1", self.f1(logits, y), on_epoch=True, sync_dist=True)
        self.log_dict(
            {"loss": loss, "perplexity": loss.exp(), "rows": len(y), "worst": logits.max().item()},
            sync_dist=True,
        )
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch, index):
        logits, y, loss = self.common(batch)
        self.scores.update(logits, y)
        self.kept.append({"loss": loss, "labels": y})
        self.log("rms", logits.square().mean().sqrt(), batch_size=len(y), sync_dist=True)
        self.log("of_zeros", logits[y == 0].sum() / max(1, (y == 0).sum()), batch_size=int((y == 0).sum()))
        return run_out() if len(y) > self.most else logits

    def predict_step(self, batch, index):
        return run_out() if len(batch[1]) > self.most else self.common(batch)[0].tolist()

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.history.append([self.kept.copy(), dict(self.trainer.callback_metrics)])
        self.scores.reset(), self.kept.clear()

    def on_train_batch_end(self, outputs, batch, index):
        self.history.append([outputs, dict(self.trainer.callback_metrics)])

    def on_after_backward(self):
        self.history.append(self.first.weight.grad.clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Classifier(Steps, lightning.LightningModule):
    pass


def loader(rows=30, batch=10, shape=(4,)):
    torch.manual_seed(1)
    return DataLoader(TensorDataset(torch.randn(rows, *shape), torch.randint(3, (rows,))), batch)


def fitted(model, callbacks, data=None, package=lightning, **options):
    gc.freeze()
    options = {"accelerator": "cpu", "max_epochs": 2, **QUIET, **options}
    trainer = package.Trainer(callbacks=callbacks, **options)
    trainer.fit(model, data or loader(), data or loader())
    return [model.state_dict(), dict(trainer.callback_metrics), getattr(model, "history", None)]


def scaled():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))}


@pytest.mark.parametrize(
    ("most", "options", "tolerance"),
    [
        (99, dict, 0),
        (4, dict, 1e-5),
        (3, lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}, 1e-5),
        (4, lambda: {"precision": "64-true"}, 1e-12),
        (4, lambda: {"precision": "bf16-mixed"}, 2e-2),
        (4, lambda: {**scaled(), "gradient_clip_val": 0.05}, 2e-2),
    ],
    ids=["fits", "split", "accumulated and clipped", "float64", "bfloat16", "scaled float16"],
)
def test_weights_logs_and_outputs_are_a_plain_runs(most, options, tolerance, caplog):
    plain = fitted(Classifier(), [], **options())
    torch.testing.assert_close(
        fitted(Classifier(most), [SplitOnOom()], **options()), plain, rtol=tolerance, atol=tolerance
    )
    assert "would end" not in caplog.text


def test_the_other_package_and_predictions():
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    models, callback = (Other(), Other(4)), SplitOnOom()
    plain, split = (
        fitted(*each, package=pytorch_lightning) for each in zip(models, ([], [callback]), strict=True)
    )
    torch.testing.assert_close(split, plain)
    trainer = pytorch_lightning.Trainer(accelerator="cpu", callbacks=[callback], **QUIET)
    torch.testing.assert_close(*(trainer.predict(model, loader()) for model in models), rtol=1e-5, atol=1e-5)


def test_batch_norm_gets_a_warning_then_an_error_unless_it_is_accepted(caplog):
    def model(most):
        return Classifier(most, middle=lambda: nn.BatchNorm1d(8))

    torch.testing.assert_close(fitted(model(99), [SplitOnOom()]), fitted(model(99), []), rtol=0, atol=0)
    assert "running out of memory would end this run" in caplog.text
    with pytest.raises(InexactSplitError, match="batch norm"):
        fitted(model(5), [SplitOnOom()])
    weights, logged, _ = fitted(model(5), [SplitOnOom(exact=False)])
    assert (weights["rest.0.num_batches_tracked"], logged["rows"]) == (12, 10)


class Potential(lightning.LightningModule):
    def __init__(self, most=99):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.most = nn.Linear(1, 1), most

    def training_step(self, batch, index):
        mask = torch.arange(4) <= batch[1][:, None]
        values = self.layer(batch[0][..., None])[..., 0]
        terms = {"energy": (values * mask).sum(1).square().mean(), "forces": 3 * values[mask].square().mean()}
        self.log_dict({f"{self.training} {name}": value for name, value in terms.items()}, batch_size=1)
        self.log(f"{self.training} total", sum(terms.values()).item(), batch_size=1)
        return run_out() if len(mask) > self.most else {"loss": sum(terms.values()), **terms}

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_terms_with_weights_of_their_own():
    callback = SplitOnOom(weight=lambda part: {"energy": len(part[1]), "forces": (part[1] + 1).sum()})
    torch.testing.assert_close(fitted(Potential(4), [callback]), fitted(Potential(), []))
    with pytest.raises(InexactSplitError, match="weight="):
        fitted(Potential(4), [SplitOnOom()])


def test_manual_optimization_is_refused():
    (model := Potential()).automatic_optimization = False
    with pytest.raises(TypeError, match="automatic optimization"):
        fitted(model, [SplitOnOom()])


def one_rank_under_a_real_limit(rank):
    class Limit(lightning.Callback):
        def on_train_start(self, trainer, module):
            resource.setrlimit(resource.RLIMIT_AS, (process_memory()["VmSize"] + 80 * 2**20, -1))

    def run(callbacks):
        data = loader(48, shape=(192, 4)).dataset
        data = DataLoader(data, batch_sampler=BalancedBatchSampler([1] * 48, 24))
        options = {
            "devices": 2,
            "strategy": "ddp",
            "accumulate_grad_batches": 2,
            "use_distributed_sampler": False,
        }
        return fitted(Classifier(width=2048), callbacks, data, max_epochs=1, **options)

    plain = run([])
    torch.testing.assert_close(run([SplitOnOom(), *[Limit()] * rank]), plain, rtol=1e-3, atol=1e-3)


def test_one_of_two_ranks_runs_out_of_real_memory():
    free, limited = fork_ranks(one_rank_under_a_real_limit, 2)
    assert ("ran out of memory" in free.output, "ran out of memory" in limited.output) == (False, True)
