from benchmarks.checking.entries import Entries

WRONG, RIGHT = Entries(), Entries()
