"""A stand-in for NVIDIA's driver, under the real cuda-bindings. It simulates: nothing here runs on a GPU.

`driver.py` keeps the driver's documented rules, `libcuda.cpp` hands its functions to cuda-bindings and runs grids as
coroutines, `mma.h` mimics the tensor cores, `kernel.h` and `assembly.py` let g++ read CUDA source, and `process.py`
puts them together in a process of their own. `streams.py` makes CPU tensors act as CUDA tensors.
"""
