"""The device itself. Its tensors are plain ones, which point at memory that a CPU tensor owns."""

import torch
from torch.utils import backend_registration


class _Module(backend_registration._DummyBackendModule):
    """What torch looks up as ``torch.emu``. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def synchronize(self, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend("emu", _Module())
torch.autograd.set_multithreading_enabled(False)  # The device has no queue for a backward thread.

DEVICE, HOST = torch.device("emu", 0), torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def point_at(x, storage, like):
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    set_.redispatch(CPU_KEY, x, storage, like.storage_offset(), like.shape, like.stride())
    return x


def _storage_on(device, owner):
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    storage.owner = owner
    return storage


def on_device(x):
    """A CPU tensor's memory and strides as a tensor of the device."""
    y = point_at(
        torch._C._acc.create_empty_tensor((0,), x.dtype), _storage_on(DEVICE, x.untyped_storage()), x
    )
    torch._C._set_conj(y, x.is_conj())
    return y


def on_host(x):
    """The reverse. An empty tensor gets a storage of its own, which an ``out=`` argument can grow."""
    if x.device != DEVICE:
        return x
    if not x.untyped_storage().nbytes():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=HOST)
    y = point_at(torch.empty(0, dtype=x.dtype, device=HOST), _storage_on(HOST, x.untyped_storage()), x)
    torch._C._set_conj(y, x.is_conj())
    return y


def _clone(storage, clone=torch.UntypedStorage.clone):
    """For ``deepcopy``, which would ask for an allocator that only C++ can register."""
    if storage.device != DEVICE:
        return clone(storage)
    return _storage_on(DEVICE, clone(_storage_on(HOST, storage)))


torch.UntypedStorage.clone = _clone

# So that ``module.to`` keeps each parameter's identity, and with it tied weights, as it does for a GPU.
_library = torch.library.Library("aten", "IMPL")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl("_has_compatible_shallow_copy_type", lambda x, y: not (x.is_meta or y.is_meta), _key)
