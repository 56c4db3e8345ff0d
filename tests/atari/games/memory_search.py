"""A search for contents of RAM that take each condition in a game's rules both ways."""

from envwire.atari.games.expressions import (
    COMPARISONS,
    Binary,
    Byte,
    Number,
    Select,
    evaluate,
    walk,
)

_FULL_BIN = {0x28: 4} | dict.fromkeys(range(0x33, 0x4C), 1)
_FULL_BOARD = dict.fromkeys(range(0x1A, 0x5A), 1)
# What chance would not find, as bytes by address. All others are zero.
HINTS = {
    "backgammon": [
        {0x00: 256 - 15, 0x01: 15},
        {0x0E: 15, 0x01: 256 - 15},
        {0x01: 15, 0x1B: 256 - 15},
    ],
    "journey_escape": [{}, {0x10: 5}],
    "klax": [_FULL_BIN]
    + [_FULL_BIN | {place: tile} for place in range(0x33, 0x4C) for tile in (0, 2, 6, 10, 14)],
    "pitfall2": [{0x47: 0x19, 0x48: 0x90}],
    "tic_tac_toe_3d": [_FULL_BOARD | {place: 0} for place in _FULL_BOARD]
    + [{0x7E: 0x10, 0x7F: 0xF3, 0x61: winner} for winner in (8, 0)]
    + [_FULL_BOARD],
}


def is_condition(node):
    return isinstance(node, Select) or (isinstance(node, Binary) and node.operator in COMPARISONS)


class MemorySearch:
    """Changes a few bytes at a time, and returns to the memories that did something new."""

    def __init__(self, game, rng):
        self._rules, self._rng = game.rules, rng
        self._reports = [game.rules.lives, game.rules.over]
        trees = [tree for _, tree in game.rules.assignments] + self._reports
        nodes = [node for tree in trees for node in walk(tree)]
        self._addresses = sorted({node.address for node in nodes if isinstance(node, Byte)})
        constants = {node.value for node in nodes if isinstance(node, Number)}
        in_bcd = {int(str(value), 16) for value in constants if 0 <= value < 100}
        self._values = sorted({value % 256 for value in constants | in_bcd | {0, 0x99, 0xFF}})
        self.unseen = {(id(n), way): n for n in nodes if is_condition(n) for way in (False, True)}
        self.outcomes = len(self.unseen)
        self._memory = bytes(256)
        self._kept = [self._memory]
        self._waiting = [
            bytes(hint.get(address, 0) for address in range(256))
            for hint in HINTS.get(game.name, [])
            for _ in range(5)  # Outlasts the unchecked frames after a reset.
        ]
        self.hinted_frames = len(self._waiting)

    def next_memory(self):
        if self._waiting:
            self._memory = self._waiting.pop(0)
            return self._memory
        rng, chance = self._rng, self._rng.random()
        memory = bytearray(rng.choice(self._kept) if chance < 0.5 else self._memory)
        if chance > 0.9:  # This also shows bytes that ALE reads and the rules do not.
            memory[:128] = rng.randbytes(128)
        elif chance > 0.8:
            value = self._value()
            for address in self._addresses:
                memory[address] = value
        for _ in range(rng.randrange(4)):
            memory[rng.choice(self._addresses)] = self._value()
        self._memory = bytes(memory)
        if rng.random() < 0.002:  # For rules that count frames.
            self._waiting += [self._memory] * 60
        return self._memory

    def _value(self):
        if self._rng.random() < 0.25:
            return self._rng.randrange(256)
        return (self._rng.choice(self._values) + self._rng.choice((-1, 0, 0, 0, 1))) % 256

    def note(self, counters):
        """Record which ways the conditions go on the last memory, from these counters."""
        unseen, values = len(self.unseen), dict(counters)
        if unseen:
            for name, tree in self._rules.assignments:
                values[name] = self._trace(tree, values)
            for tree in self._reports:
                self._trace(tree, values)
        if len(self.unseen) < unseen:
            self._kept.append(self._memory)

    def _trace(self, node, values):
        """Evaluate lazily, so that a condition counts only where its result is used."""
        if isinstance(node, Select):
            way = bool(self._trace(node.condition, values))
            self.unseen.pop((id(node), way), None)
            return self._trace(node.then if way else node.otherwise, values)
        if not isinstance(node, Binary):
            return evaluate(node, self._memory, values)
        left, right = (Number(self._trace(side, values)) for side in (node.left, node.right))
        result = evaluate(Binary(node.operator, left, right), (), {})
        self.unseen.pop((id(node), bool(result)), None)
        return result
