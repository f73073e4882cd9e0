"""Runs a call on every kernel that accepts it, into poisoned memory between guard bands."""

import dataclasses

import torch

import bitroof

GUARD = 256  # elements; keeps a view as aligned as its buffer


def has_native_cuda():
    return torch.cuda.is_available() and bitroof.testing.kernels("cuda") != ("portable",)


planned_as = []  # pytest's --plan-as, as a number


def architecture():
    """That of the GPU as the planner sees it, such as 86."""
    major, minor = torch.cuda.get_device_capability()
    return planned_as[0] if planned_as else 10 * major + minor


def has_tuned_bf16(device):
    """GPUs before sm_80 have no bf16 tensor cores."""
    return device != "cuda" or architecture() >= 80


def embed(tensor, offset=0, padding=0):
    """A copy that starts `offset` elements into a buffer, with `padding` after each row.

    The rest of the buffer is 0xFF bytes, which are NaN as any float: a stray read shows.
    """
    pitch = tensor.shape[-1] + padding
    count = tensor.shape[:-1].numel() * pitch
    size = (count + offset + 2 * GUARD) * tensor.element_size()
    buffer = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    rows = buffer[GUARD + offset :][:count].view(*tensor.shape[:-1], pitch)
    view = rows[..., : tensor.shape[-1]]
    if tensor.element_size() == 1:
        view.view(torch.uint8).copy_(tensor.view(torch.uint8))
        return view
    return view.copy_(tensor)


def take_guarded(view):
    """Returns the contents of an embedded view, and asserts that nothing else was written."""
    contents = view.clone()
    view.view({2: torch.int16, 4: torch.int32}[view.element_size()]).fill_(-1)
    buffer = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
    assert buffer.min() == 0xFF, "a guard band was overwritten"
    return contents


@dataclasses.dataclass(frozen=True)
class Backend:
    device: str
    kernels: tuple

    @staticmethod
    def native(device):
        return Backend(device, bitroof.testing.kernels(device))

    def accepting(self, x, w, bias=None, **options):
        """The kernels that can serve a call."""
        names = []
        for name in self.kernels:
            with bitroof.testing.force_kernel(name):
                try:
                    assert bitroof.plan(x, w, bias, **options).kernel in (name, "none")
                except NotImplementedError:
                    continue
            names.append(name)
        return names

    def results(self, x, w, bias=None, *, out_offset=0, out_padding=0, **options):
        """{kernel: y} for every kernel that accepts the call; at least one must."""
        found = {}
        shape = (*x.shape[:-1], w.shape[0])
        poison = torch.full(
            shape, torch.nan, dtype=options.get("out_dtype") or x.dtype, device=x.device
        )
        for name in self.accepting(x, w, bias, **options):
            out = embed(poison, out_offset, out_padding)
            with bitroof.testing.force_kernel(name):
                assert bitroof.linear(x, w, bias, out=out, **options) is out
            found[name] = take_guarded(out)
        assert found, f"no kernel accepts {w}"
        return found
