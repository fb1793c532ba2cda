"""A bytecode interpreter that runs a call on the real objects, and writes down what it read and wrote.

It knows nothing of tensors, and never imports torch. An object is *old* if it existed before the call and *fresh*
otherwise. Soundness rests on one rule: an old object reaches interpreted code only through the `Ledger`, which guards
the path to it. So C code runs only through a model that first reads what the C code will read. Anything else makes the
interpreter give up: the call still finishes, with the right result, but proves nothing.
"""

import sys

SUPPORTED = sys.implementation.name == "cpython" and (3, 11) <= sys.version_info[:2] <= (3, 14)
