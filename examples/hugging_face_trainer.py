"""A Hugging Face Trainer whose steps survive running out of memory: python examples/hugging_face_trainer.py

Copy the class. It also runs under torchrun. The model and the text here are made up, and need no download.
"""

import tempfile
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from rank0util import BatchExecutor


class SplittingTrainer(Trainer):
    """For a model that is trained on the next token. For others, change what `tokens` counts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.executor = BatchExecutor()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        model.train()
        inputs, scaler = self._prepare_inputs(inputs), self.accelerator.scaler
        # Given num_items_in_batch, these divide their sum by the tokens of all the accumulated batches.
        is_share = num_items_in_batch is not None and (
            self.model_accepts_loss_kwargs or self.compute_loss_func
        )

        def tokens(part: Any) -> torch.Tensor:
            return (part["labels"][..., 1:] != -100).sum()

        all_tokens = tokens(inputs)

        def loss_fn(model: Any, part: Any) -> torch.Tensor:
            # `accumulate` wants a mean, and weights it by the part's tokens. A share must not shrink twice.
            own = tokens(part)
            with self.compute_loss_context_manager():
                loss = self.compute_loss(model, part, num_items_in_batch=num_items_in_batch)
            if is_share:
                loss = loss / (own / all_tokens if all_tokens else 1)
            else:
                loss = loss / self.current_gradient_accumulation_steps
            return scaler.scale(loss) if scaler else loss

        loss = self.executor.accumulate(model, loss_fn, inputs, weight=tokens)
        return loss / scaler.get_scale() if scaler else loss


def tiny_model(dropout: float = 0.1) -> GPT2LMHeadModel:
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, **rates))


def texts() -> list[dict[str, torch.Tensor]]:
    """Counting upwards, to different lengths."""
    rows = [(torch.arange(start, start + 12) % 50, torch.arange(12) < 2 + start % 11) for start in range(64)]
    return [{"input_ids": ids, "labels": ids.where(mask, -100)} for ids, mask in rows]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, gradient_accumulation_steps=2, learning_rate=0.01, use_cpu=True)
        print(SplittingTrainer(tiny_model(), arguments, train_dataset=texts()).train().metrics)
