"""A known load: python load.py MIB BUSY. It needs only the driver's own libcuda."""

import ctypes
import sys
import time

# Spins for the given number of nanoseconds.
SPIN = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 duration) {
    .reg .u64 %end, %now;
    .reg .pred %again;
    ld.param.u64 %end, [duration];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
wait:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %again, %now, %end;
    @%again bra wait;
    ret;
}
"""
PERIOD_SECONDS = 0.02


def main(mib, busy):
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with {status}")

    context, module, kernel, memory = (ctypes.c_void_p() for _ in range(4))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(mib * 2**20))
    call("cuModuleLoadData", ctypes.byref(module), SPIN)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    duration = ctypes.c_uint64(int(busy * PERIOD_SECONDS * 1e9))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(duration))
    print("ready", flush=True)
    while True:
        if busy:
            call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
            call("cuCtxSynchronize")
        time.sleep((1 - busy) * PERIOD_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
