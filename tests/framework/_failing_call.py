"""Usage: _failing_call.py SYSTEM_CALL_NUMBER ERRNO COMMAND...

Runs COMMAND with that call always failing. strace can't do this: the worker's own filter kills the call that it fakes.
"""

import ctypes
import os
import struct
import sys

LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ERRNO, ALLOW = 0x0005_0000, 0x7FFF_0000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2

number, errno, *command = sys.argv[1:]
steps = [
    (LOAD_WORD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, int(number)),
    (RETURN, 0, 0, ERRNO | int(errno)),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program) == 0
os.execvp(command[0], command)
