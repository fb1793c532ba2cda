"""Writes a random program."""

from dataclasses import replace
from random import Random

from fuzz import blocks  # noqa: F401
from fuzz.draft import Draft, Unsuitable
from fuzz.program import Program
from fuzz.rules import RULES


def random_program(seed, targets, symbolic_share):
    random = Random(seed)
    d = Draft(random, size_sets=3 if random.random() < symbolic_share else 1)
    # Leaving rules out at random makes programs that are dense in the others.
    rules = random.sample(list(RULES), random.randint(3, len(RULES)))
    length = random.choice([2, 4, 6, 9, 14, 20])
    for attempt in range(200):
        if len(d.statements) >= length:
            break
        rules = rules if attempt < 100 else list(RULES)
        try:
            random.choices(rules, [RULES[r] for r in rules])[0](d)
        except Unsuitable:
            continue
    used = {name for statement in d.statements for name in statement.operands}
    outputs = tuple(s.target for s in d.statements if s.target not in used or d.chance(0.1))
    program = Program(tuple(d.inputs), tuple(d.statements), outputs, random.randrange(1000), d.one_of(1, 2, 3))
    options = {"dynamic": d.one_of(True, True, True, None) if len(d.scopes) > 1 else False}
    if d.chance(0.25):
        options["target"] = random.choice(targets)
    return replace(program, options=options).pruned()
