"""Master weights that a script keeps itself: its optimizer steps copies of the model's tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from .step import Step

#: For a tensor of the model: its master, and where it begins in that one's elements.
Masters = dict[torch.Tensor, tuple[torch.Tensor, int]]


def find_masters(
    step: Step, held: Sequence[torch.Tensor], modules: Iterable[torch.nn.Module]
) -> Masters:
    """A tensor that an optimizer has `held` is a master if, rounded, it is some of the model's, end
    to end: after the update, or else before it."""
    own = dict.fromkeys(each for module in modules for each in module.parameters())
    stepped = set(held)
    free = [each for each in own if each.requires_grad and each not in stepped]
    masters: Masters = {}
    for master in (each for each in held if each not in own and free):
        before = [step.updates[master].weights] if master in step.updates else []
        for values in (master.detach(), *before):
            if found := _cut_into(values.flatten(), [each for each in free if each not in masters]):
                masters |= {each: (master, begin) for each, begin in found.items()}
                break
    return masters


def _cut_into(values: torch.Tensor, tensors: Sequence[torch.Tensor]) -> dict[torch.Tensor, int]:
    found: dict[torch.Tensor, int] = {}
    begin = 0
    while begin < len(values):
        for each in (one for one in tensors if one not in found and one.numel()):
            piece = values[begin : begin + each.numel()]
            if piece.to(each.device, each.dtype).equal(each.detach().flatten()):
                found[each], begin = begin, begin + each.numel()
                break
        else:
            return {}
    return found


def through_masters(step: Step, masters: Masters) -> Step:
    """The step as if the optimizer had stepped the model's own tensors, in the masters' format."""
    copies = {master for master, _ in masters.values()}

    def cut(tensor: torch.Tensor, whole: torch.Tensor | None) -> torch.Tensor | None:
        master, begin = masters[tensor]
        if whole is None or whole.numel() != master.numel():
            return whole
        return whole.detach().flatten()[begin : begin + tensor.numel()].view(tensor.shape)

    def cut_all(
        tensor: torch.Tensor, wholes: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        return {key: cut(tensor, whole) for key, whole in wholes.items()}

    def by_tensor(found: Mapping[torch.Tensor, torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
        own = {each: value for each, value in found.items() if each not in copies}
        return own | {each: cut(each, found[m]) for each, (m, _) in masters.items() if m in found}

    updates = {each: update for each, update in step.updates.items() if each not in copies}
    for tensor, (master, _) in masters.items():
        if (update := step.updates.get(master)) is not None:
            updates[tensor] = replace(
                update,
                weights=cut(tensor, update.weights),
                applied=cut(tensor, update.applied),
                slots_before=cut_all(tensor, update.slots_before),
                slots_after=cut_all(tensor, update.slots_after),
                replays=cut_all(tensor, update.replays),
            )

    def renamed(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        chosen = set(tensors)
        return [
            each for each in updates if masters.get(each, (each,))[0] in chosen or each in chosen
        ]

    # While it is another model's turn, a master gets nothing of its tensor's gradient.
    idle = {each: torch.zeros_like(each) for each in masters if each not in updates}
    for backward in step.backwards:
        backward.direct = {key: one for key, one in backward.direct.items() if key not in idle}
        for use in backward.uses:
            use.dropped |= idle.keys()

    return replace(
        step,
        raw=by_tensor(step.raw) | idle if step.has_unclipped else {},
        gradient=by_tensor(step.gradient) | idle,
        carried={key: each for key, each in by_tensor(step.carried).items() if key not in idle},
        changes={each: step.changes.get(masters.get(each, (each,))[0], []) for each in updates},
        clippings=[each | {"parameters": renamed(each["parameters"])} for each in step.clippings],
        updates=updates,
        updated=by_tensor({each: each for each in copies}),
        working={each: each.detach() for each in masters}
        if (updates | idle).keys() == masters.keys()
        else {},
        narrow_updates=set(renamed(step.narrow_updates)),
    )
