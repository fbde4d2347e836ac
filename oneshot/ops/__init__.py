"""Operators on arrays and tensors: Numba kernels, their references, and dispatch to `oneshot.ops.gpu`.

Each kernel has one short reference that defines its result and against which it is tested. The references
of the differentiable operators also run on devices that have no kernel.

The kernels do not check bounds, and share two idioms that matter for speed:

- Indices are unsigned, by dtype or by a cast such as `np.uint64(i)`. For a signed index, Numba adds a test
  and an addition to every access, to support negative values.
- Data-dependent branches, which the CPU would mispredict, are replaced by arithmetic. To append an element
  conditionally, a kernel always writes it and then adds the boolean condition to the length.
"""
