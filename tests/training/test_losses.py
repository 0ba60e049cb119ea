from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from drillyard.training.losses import episode_weights, token_losses
from drillyard.training.settings import GrpoSettings

LENGTH = 12


@pytest.fixture(scope="module")
def trl_trainer(tiny, tmp_path_factory):
    """A real GRPOTrainer. The test hands it the log-probs, so that only the loss is compared."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Given(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            return self.given, torch.zeros_like(self.given), None

    def build(**settings):
        config = GRPOConfig(
            str(tmp_path_factory.mktemp("trl")), use_cpu=True, bf16=False, max_completion_length=LENGTH, **settings
        )
        prompts = Dataset.from_list([{"prompt": "a"}] * 8)
        trainer = Given(tiny(), lambda completions, **_: [0.0] * len(completions), config, train_dataset=prompts)
        trainer.model.train()
        trainer.current_gradient_accumulation_steps = 1
        return trainer

    return build


def random_batch(off_policy):
    """Six episodes of different lengths, with tool results in the middle and one masked altogether."""
    generator = torch.Generator().manual_seed(0)
    logprobs, old, reference, sampler = -2 + 0.5 * torch.randn(4, 6, LENGTH, generator=generator)
    old += torch.linspace(-0.6, 0.6, 6)[:, None]
    sampler[0, 3] = torch.nan
    completion = torch.arange(LENGTH) < torch.tensor([[12], [1], [7], [0], [9], [3]])
    own = (torch.arange(LENGTH) % 5 != 2).expand(6, -1)
    advantages = torch.tensor([-1.2, 0.7, 0.0, 2.0, 1.1, -0.4])
    return SimpleNamespace(**locals() | {"logprobs": logprobs.requires_grad_(), "old": old if off_policy else None})


def our_loss(batch, settings, vllm):
    masks = batch.completion & batch.own
    old = batch.logprobs.detach() if batch.old is None else batch.old
    total = 0.0
    for row, weight in enumerate(episode_weights(masks.sum(-1).tolist(), settings)):
        if (mask := masks[row]).any():
            reference = batch.reference[row][mask] if settings.beta else None
            sampler = batch.sampler[row][mask] if vllm else None
            terms = token_losses(
                batch.logprobs[row][mask], old[row][mask], reference, batch.advantages[row].item(), settings, sampler
            )
            total += weight * sum(terms.values()).sum()
    return total


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.1, "epsilon": 0.1, "epsilon_high": 0.3},
        {"importance_sampling_level": "sequence", "beta": 0.04, "epsilon": 0.05},
        {"delta": 1.4, "epsilon_high": 0.28},
    ],
)
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "bnpo", "cispo"])
def test_loss_and_gradient_match_trls(trl_trainer, loss_type, settings):
    settings = settings | {"loss_type": loss_type}
    if loss_type == "cispo":
        settings["epsilon_high"] = 1 + settings.get("epsilon_high", 0.2)
    trainer = trl_trainer(**settings)
    trainer.vllm_importance_sampling_mode = "token_truncate"
    for off_policy, trainer.use_vllm in ((False, False), (True, False), (True, True)):
        batch = random_batch(off_policy)
        trainer.given = batch.logprobs
        inputs = defaultdict(
            lambda: torch.ones(6, 2, dtype=torch.long),
            completion_ids=torch.ones(6, LENGTH, dtype=torch.long),
            completion_mask=batch.completion.long(),
            tool_mask=batch.own.long(),
            advantages=batch.advantages,
            old_per_token_logps=batch.old,
            sampling_per_token_logps=batch.sampler,
            sampling_mask=None,
            ref_per_token_logps=batch.reference,
            num_items_in_batch=(batch.completion & batch.own).sum(),
        )
        theirs = trainer.compute_loss(trainer.model, inputs)
        ours = our_loss(batch, GrpoSettings(max_turn_tokens=LENGTH, **settings), trainer.use_vllm)
        assert ours.item() == pytest.approx(theirs.item(), rel=1e-5, abs=1e-7)
        wanted, found = (torch.autograd.grad(loss, batch.logprobs)[0] for loss in (theirs, ours))
        assert wanted.abs().max() > 1e-3
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("loss_type", ["dapo", "cispo"])
@pytest.mark.parametrize(("policy", "other"), [(-120.0, -1.0), (-1.0, -120.0)])
def test_far_apart_log_probs_give_a_finite_loss_and_gradient(dtype, loss_type, policy, other):
    logprobs = torch.tensor([policy], dtype=dtype, requires_grad=True)
    others = torch.tensor([other], dtype=dtype)
    for old in (logprobs.detach(), others):
        loss = sum(token_losses(logprobs, old, others, -1.0, GrpoSettings(beta=0.04, loss_type=loss_type)).values())
        assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()
