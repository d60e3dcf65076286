"""The blocks that work on each position by itself. Each rank has a share of every MLP's width."""

from dataclasses import dataclass

from torch import Tensor

from ekiden_engine.backends.parts import Experts, Linear, Norm
from ekiden_engine.models.step import Step


@dataclass(frozen=True)
class Mlp:
    """A dense MLP."""

    up: Linear  # With its gate, if it has one.
    down: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return step.ranks.sum(self.own_share(x, step))

    def own_share(self, x: Tensor, step: Step) -> Tensor:
        """This rank's term of the output."""
        return step.linear(step.linear(x, self.up), self.down)


@dataclass(frozen=True)
class Mixture:
    """The experts that a token is routed to, and any that all tokens share."""

    experts: Experts
    latent: tuple[Linear, Linear] | None  # To the width that the experts work in, and back.
    shared: Mlp | None
    shared_gate: Linear | None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops = step.ops
        if self.latent is None:
            y = ops.mix_experts(x, self.experts)
        else:
            down, up = self.latent
            y = step.linear(ops.mix_experts(step.linear(x, down), self.experts, router_input=x), up)
        if self.shared is not None:
            shared = self.shared.own_share(x, step)
            if self.shared_gate is not None:
                shared = ops.product(shared, step.linear(x, self.shared_gate))
            y = ops.add(y, shared)
        return step.ranks.sum(y)


@dataclass(frozen=True)
class MlpBesideExperts:
    """A dense MLP and experts side by side. The experts and their router normalise the residual for themselves."""

    mlp: Mlp
    mlp_output_norm: Norm
    router_norm: Norm
    experts_norm: Norm
    experts: Experts
    experts_output_norm: Norm

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops = step.ops
        dense = ops.add_norm(self.mlp(x, step), None, self.mlp_output_norm)
        router_input = ops.add_norm(step.residual, None, self.router_norm)
        routed = ops.mix_experts(ops.add_norm(step.residual, None, self.experts_norm), self.experts, router_input)
        return ops.add(dense, ops.add_norm(step.ranks.sum(routed), None, self.experts_output_norm))


@dataclass(frozen=True)
class LayerInput:
    """Gates an embedding of the token that only this layer has into the residual. Every rank has all of it."""

    table: Linear
    table_scale: float
    projection: Linear  # Of the model's own embedding.
    projection_norm: Norm
    gate: Linear
    output: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops = step.ops
        assert step.embeddings is not None
        projected = ops.add_norm(step.linear(step.embeddings, self.projection), None, self.projection_norm)
        own = ops.add(projected, ops.embed(self.table, step.batch, self.table_scale))
        return step.linear(ops.product(step.linear(x, self.gate), own), self.output)
