"""The names of axes that mean something when results are judged, located and drawn."""

LAYOUT_AXES = {
    "bshd": ("batch", "seq", "head", "dim"),
    "bhsd": ("batch", "head", "seq", "dim"),
    "thd": ("token", "head", "dim"),
}
# Each index on these axes is judged apart from the others, as a slice.
SLICED_AXES = ("batch", "group", "head")
# These axes count rows, even where one of them comes last.
ROW_AXES = ("seq", "token")
# By custom, tensors with these names hold one value for each row, with the heads before the rows.
ROW_STATISTICS = ("lse",)
