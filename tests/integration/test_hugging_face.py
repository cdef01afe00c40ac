"""The example's Trainer, short of memory, against a stock Trainer that is not."""

import gc
import runpy

import pytest
import torch
from transformers import Trainer, TrainingArguments

from tests.launch import ROOT, fork_ranks

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "hugging_face_trainer.py"))


def trained(kind, folder, most=99, dropout=0.0, counts_tokens=True):
    def run_out(module, args, output):
        if len(output) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    gc.freeze()
    model = EXAMPLE["tiny_model"](dropout)
    model.lm_head.register_forward_hook(run_out)
    settings = {"gradient_accumulation_steps": 2, "max_steps": 3, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, optim="sgd", learning_rate=0.5, use_cpu=True, **settings)
    trainer = kind(model, arguments, train_dataset=EXAMPLE["texts"]())
    trainer.model_accepts_loss_kwargs = counts_tokens
    return trainer.train().training_loss, model.state_dict()


@pytest.mark.parametrize(
    ("most", "options"), [(3, {}), (1, {}), (3, {"counts_tokens": False}), (99, {"dropout": 0.1})]
)
def test_the_weights_and_the_loss_are_a_stock_runs(tmp_path, most, options, caplog):
    ours = trained(EXAMPLE["SplittingTrainer"], tmp_path, most, **options)
    torch.testing.assert_close(ours, trained(Trainer, tmp_path, **options), rtol=1e-5, atol=1e-5)
    assert "would end" not in caplog.text


def one_rank_is_short(rank, folder):
    ours = trained(EXAMPLE["SplittingTrainer"], folder, most=3 if rank else 99)
    assert torch.distributed.get_world_size() == 2
    torch.testing.assert_close(ours, trained(Trainer, folder), rtol=1e-5, atol=1e-5)


def test_one_of_two_ranks_is_short_of_memory(tmp_path):
    _, short = fork_ranks(one_rank_is_short, 2, tmp_path)
    assert "ran out of memory" in short.output
