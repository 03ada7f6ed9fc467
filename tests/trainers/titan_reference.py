"""Train one of torchtitan's models in one CPU process, with nothing of torchtitan-npu."""

from unittest import mock

import tomllib
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torchtitan.config import JobConfig
from torchtitan.models.moe import MoE
from torchtitan.protocols.train_spec import get_train_spec

from .commands import HERE

CONFIG_FILE = HERE / "torchtitan.toml"
CONFIG = tomllib.loads(CONFIG_FILE.read_text())


def build(name, flavor=CONFIG["model"]["flavor"]):
    spec = get_train_spec(name)
    model_args = spec.model_args[flavor]
    job = JobConfig()
    job.training.seq_len = CONFIG["training"]["seq_len"]
    model_args.update_from_config(job)
    torch.manual_seed(0)
    model = spec.model_cls(model_args)
    with torch.no_grad():
        model.init_weights(buffer_device=torch.device("cpu"))
        # torchtitan's own are so small that a wrong rotation or activation hardly moves the loss.
        for weight in model.layers.parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
    return model


def save(model, folder):
    """Save the weights. The experts' `w1` and `w3` are joined, as `npu_gmm` expects."""
    weights = model.state_dict()
    for name in list(weights):
        if name.endswith(".experts.w1"):
            experts = name.removesuffix(".w1")
            halves = [weights.pop(f"{experts}.w1"), weights.pop(f"{experts}.w3")]
            weights[f"{experts}.w13"] = torch.cat(halves, dim=1)
    dcp.save(weights, checkpoint_id=folder, no_dist=True)


def balance_experts(model):
    """Raise the routing bias of the experts that got few tokens, as torchtitan does."""
    for module in model.modules():
        if isinstance(module, MoE):
            counts = module.tokens_per_expert
            change = module.load_balance_coeff * (counts.mean() - counts).sign()
            module.expert_bias += change - change.mean()
            counts.zero_()


def count_tokens(experts, bins, min, max):
    """The router counts with `histc`, which takes no integers on the CPU."""
    return torch.bincount(experts, minlength=bins)


@mock.patch("torch.histc", count_tokens)
def train(model, batches):
    """Return the loss and the gradients' norm at each step."""
    settings = CONFIG["optimizer"]
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=settings["lr"],
        betas=(settings["beta1"], settings["beta2"]),
        weight_decay=settings["weight_decay"],
    )
    losses, norms = [], []
    for tokens in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CONFIG["training"]["max_norm"])
        balance_experts(model)
        optimizer.step()
        losses.append(loss.item())
        norms.append(norm.item())
    return losses, norms
