"""Shows what the compiler did: reports, diagrams, traces and profiler events.

Compiling imports only `origins`. The rest is loaded when someone looks.
"""
