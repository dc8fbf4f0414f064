"""A fuzzer's bytes, read as decisions. Zeros, and the end of the bytes, always choose what a sound file has."""

_EDGES = (0, 1, -1, 2, 3, 4, 8, 16, 255, 2**15, 2**31 - 1, 2**31, -(2**31), 2**32, 2**48, 2**63 - 1, 2**63, 2**64 + 1)


class Choices:
    def __init__(self, data):
        self._data, self._position = data, 0

    def take(self, count):
        self._position += count
        return self._data[self._position - count : self._position]

    def below(self, bound):
        return int.from_bytes(self.take(1 if bound <= 256 else 2), "little") % bound

    def one_in(self, count):
        return self.below(count) == count - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def integer(self):
        return self.pick(_EDGES) if self.one_in(2) else self.below(40)

    def blob(self, longest=16):
        return self.take(self.below(longest + 1))

    def damaged(self, content):
        """With a few bytes overwritten, inserted or removed, or cut short."""
        result = bytearray(content)
        for _ in range(1 + self.below(3)):
            at, kind = self.below(len(result) + 1), self.below(8)
            if kind < 4:
                new = self.blob(4)
                result[at : at + len(new)] = new
            elif kind == 4:
                result[at : at + 4] = (self.integer() % 2**32).to_bytes(4, "little")
            elif kind == 5:
                result[at:at] = self.blob()
            else:
                del result[at : at + self.below(9) if kind == 6 else None]
        return bytes(result)
