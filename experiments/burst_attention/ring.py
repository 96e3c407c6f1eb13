"""BurstAttention as each member of a ring runs it, on its own shard of the sequence."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .tiles import Mask, OnlineSoftmax, Tiling


class Ring:
    """One member's view of a process group. Without a group it is alone."""

    def __init__(self, group: Any = None, through_cpu: bool = False) -> None:
        self._group, self._through_cpu = group, through_cpu
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self.sent = Counter[str]()
        """The elements that this member has sent, by purpose."""

    def send(self, tensor: Tensor, to: int, purpose: str) -> Callable[[], None]:
        """Start to send. The result waits until that is done."""
        self.sent[purpose] += tensor.numel()
        wire = (tensor.cpu() if self._through_cpu else tensor).contiguous()
        return self._group.send([wire], to, 0).wait if wire.numel() else lambda: None

    def receive(self, shape: Sequence[int], like: Tensor, source: int) -> Callable[[], Tensor]:
        """Start to receive. The result waits for the tensor."""
        wire = like.new_empty(shape, device="cpu" if self._through_cpu else like.device)
        work = self._group.recv([wire], source, 0) if wire.numel() else None

        def wait() -> Tensor:
            if work:
                work.wait()
            return wire.to(like.device)

        return wait

    def pass_on(self, bundle: Tensor, coming: int, purpose: str) -> Callable[[], Tensor]:
        """Send a bundle to the next member, and get one of `coming` positions from the last."""
        if self.size == 1:
            return lambda: bundle
        shape = (*bundle.shape[:-2], coming, bundle.shape[-1])
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        # NCCL serves requests in order, so neighbours must not all begin by sending.
        if self.rank % 2:
            received, sent = self.receive(shape, bundle, before), self.send(bundle, after, purpose)
        else:
            sent, received = self.send(bundle, after, purpose), self.receive(shape, bundle, before)

        def wait() -> Tensor:
            sent()
            return received()

        return wait

    def visitors(self, lengths: Sequence[int]) -> list[tuple[range, int]]:
        """For each hop: the positions of the shard at hand, and the length of the next."""
        ends = list(accumulate(lengths))
        owners = [(self.rank - hop) % self.size for hop in range(self.size)]
        return [(range(ends[o] - lengths[o], ends[o]), lengths[o - 1]) for o in owners]


def forward(
    ring: Ring, lengths: Sequence[int], tiling: Tiling, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Queries stay, while keys and values go round. Returns O and lse."""
    softmax, bundle = OnlineSoftmax(q, v.shape[-1]), torch.cat([k, v], -1)
    hops = ring.visitors(lengths)
    for keys, coming in hops:
        arrival = ring.pass_on(bundle, coming, "forward")  # travels while this block is computed
        k, v = bundle.split([k.shape[-1], v.shape[-1]], -1)
        for i, j, s in tiling.scores(q, k, hops[0][0], keys):
            softmax.add(i, s, v[..., j, :])
        bundle = arrival()
    return softmax.result()


def backward(
    ring: Ring, lengths: Sequence[int], tiling: Tiling, *shards: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From Q, K, V, O, lse and dO. Keys and values stay, while (Q, dO, D, lse, dQ) goes round.

    D = rowsum(dO ∘ O)        P = exp(S − lse)        dS = P ∘ (dO·Vᵀ − D)
    dV += Pᵀ·dO        dK += c·dSᵀ·Q        dQ += c·dS·K
    """
    q, k, v, out, lse, d_out = shards
    c, dk, dv = q.shape[-1] ** -0.5, torch.zeros_like(k), torch.zeros_like(v)
    parts = [q, d_out, (d_out * out).sum(-1, keepdim=True), lse, torch.zeros_like(q)]
    bundle, widths = torch.cat(parts, -1), [part.shape[-1] for part in parts]
    hops = ring.visitors(lengths)
    for queries, coming in hops:
        q, d_out, d, lse, dq = bundle.split(widths, -1)
        for i, j, s in tiling.scores(q, k, queries, hops[0][0]):
            p = s.sub_(lse[..., i, :]).exp_()
            dv[..., j, :] += p.mT @ d_out[..., i, :]
            ds = p.mul_((d_out[..., i, :] @ v[..., j, :].mT).sub_(d[..., i, :]))
            dk[..., j, :].add_(ds.mT @ q[..., i, :], alpha=c)
            dq[..., i, :].add_(ds @ k[..., j, :], alpha=c)
        bundle = ring.pass_on(bundle, coming, "backward")()
    return bundle.split(widths, -1)[-1], dk, dv


class Attend(torch.autograd.Function):
    """Autograd for a `forward` and a `backward` of the above kind. It keeps no scores."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        exact = [t.to(torch.promote_types(t.dtype, torch.float32)) for t in (q, k, v)]
        with torch.autocast(q.device.type, enabled=False):
            out, lse = forward(*exact)
        ctx.run_backward = backward
        ctx.save_for_backward(*exact, out, lse)
        return out.to(q.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        saved = ctx.saved_tensors
        with torch.autocast(d_out.device.type, enabled=False):
            return None, None, *ctx.run_backward(*saved, d_out.to(saved[0].dtype))


def burst_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ring: Ring | None = None,
    *,
    lengths: Sequence[int] | None = None,
    mask: Mask | None = None,
    tile: int = 64,
) -> Tensor:
    """This member's shard of the attention output. Every member of the ring must call it.

    `lengths` are the members' shard lengths in order of rank; by default they are equal.
    """
    ring, tiling = ring or Ring(), Tiling(mask or Mask(), tile)
    lengths = lengths or [q.shape[-2]] * ring.size
    if len(lengths) != ring.size or {t.shape[-2] for t in (q, k, v)} != {lengths[ring.rank]}:
        raise ValueError(f"the lengths {list(lengths)} do not fit this ring and these shards")
    passes = (partial(one, ring, lengths, tiling) for one in (forward, backward))
    return Attend.apply(*passes, q, k, v)
