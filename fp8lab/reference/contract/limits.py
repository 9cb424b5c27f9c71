"""Every threshold by which a result is judged or a cause is named, each with its reason.

An element's budget is the rounding error predicted for it, and a deviation is one standard
deviation of that. A slice is one matrix of a result, such as one head of one sequence. A gain is a
factor by which a result is too large or too small. A name that ends in SIGMAS counts standard
errors. Never widen a limit to let a kernel pass: find the term that its budget lacks.
"""

# The verdict

# An element fails beyond this many deviations. A true Gaussian gets there once in 10 ** 10.
ELEMENT_LIMIT = 6.5
# A slice fails if the rms of its errors, in deviations, exceeds RMS_LIMIT by RMS_SIGMAS standard
# errors. An exact budget gives an rms of 1; the rest covers the approximations in the budgets.
RMS_LIMIT, RMS_SIGMAS = 1.15, 3
# The gain fitted to a slice, or to a whole tensor, fails beyond this many standard errors.
GAIN_SIGMAS = 5
# The same test for a tile of rows, or for one column. The limit is wider, since a slice has many
# such parts, and each has few rows from which to estimate its standard error.
PART_SIGMAS = 7
# The height of those tiles. It divides the tile sizes that most kernels use.
PART_ROWS = 32
# A column can be the difference of two nearly equal terms in every row. They round to different
# values only at rare scales, which replays (see below) seldom hit. So all rows of a column may
# share an offset of up to this many deviations.
SHARED_COLUMN_ERROR = 3
# Above this rms, tiles and columns get no gain test, as the bad rows are plain already.
OBVIOUS_RMS = 5
# An element with this much bias has no defined value. It must only not be NaN or Inf.
ANY_FINITE_VALUE = 2.0**128

# A descale is a float32 quotient, which kernels take in several ways that differ by this share.
FLOAT32_ROUNDINGS = 2.0**-21
# The kernel's own descale is trusted while the largest value of its block gets a code this many
# times the least normal one. Under that, subnormal steps would excuse losing most of the block.
LEAST_TOP_CODE = 4
# A block counts as no smaller than this share of the tensor, as scale rules have floors.
LEAST_BLOCK = 2.0**-14

# Plain arrays, whose budget is a guess from their values

# An element over this many times the median size of its row, and of its column, is an outlier. The
# largest of a million Gaussian values is 7 times their median size.
OUTLIER = 8
# The median is taken over about this many elements.
USUAL_SAMPLE = 64
# A few steps of arithmetic have this many times the noise of one rounding. A row's statistic, or a
# GPU's fast exp or rsqrt, moves all of the row by up to the second number of roundings.
ARITHMETIC_NOISE, ARITHMETIC_BIAS = 4, 64
# The lowest values of a row are taken for a mask if they are this far below zero. -1e4 is in use.
LEAST_MASK = 9e3

# Replays. They redo the reference's roundings at random scales, to measure errors that are
# correlated because inputs repeat.

# How many are drawn for a slice.
REPLAYS = 16
# The weight of the variance that replays find beyond the budget. Many elements may share a single
# rounding, whose error can reach 2.4 times its rms, and 2.4 ** 2 is about 6.
CORRELATED_WEIGHT = 6
# Replays are costly, so they are skipped if the error is over this many times the limit and what
# is being judged is rows of zeros, a candidate fault, or a result that has failed already.
BEYOND_REPLAYS = 4
# Once a slice fails in spite of its replays, the verdict is settled. Replaying stops there if the
# replays left at least this share of the slice's rms error.
REPLAYS_CHANGE_LITTLE = 0.8
# Otherwise it stops after this many slices, if replays rescued none of them.
ENOUGH_REPLAYS = 6
# Stating a sensitivity takes the replays of one slice. For a larger one none is stated.
MOST_REPLAYED_FOR_SENSITIVITY = 1 << 18
# A tighter budget is tried on a passing kernel only if no slice has an rms error of more deviations
# than this. One that makes the roundings that its budget allows for has 0.3 or more.
LITTLE_OF_THE_BUDGET = 0.15

# The search for a known fault

# Faults are ranked on a sample of this many rows and columns, which keeps each try cheap.
SAMPLE_ROWS, SAMPLE_COLUMNS = 24, 32
# In that ranking no element counts for more deviations than this, so none outweighs all others.
SAMPLE_ERROR_CAP = 50.0
# A fault's values must lie within this share of the size of the kernel's. Otherwise tiny values
# would match any others that are tiny.
MAX_RELATIVE_DIFFERENCE = 0.6
# distance(kernel, fault) must be under FAULT_NEARER * distance(kernel, reference), and under
# FAULT_DISTANCE deviations. A convention, such as another base for the LSE, has a looser ratio,
# since it must then make every tensor pass.
FAULT_NEARER, FAULT_DISTANCE, CONVENTION_NEARER = 0.6, 4.0, 0.8
# Faults within this factor of the best distance tie, and keep their order of likelihood.
TIED = 1.25
# This many of the nearest faults are computed in full, which costs about a reference's run each.
MOST_CONFIRMED = 4
# A fault must also fit this many passing slices: if it would break them, it is not the cause.
PASSING_SLICES_CHECKED = 3
# A fault's own budget may be so wide that any tensor fits it. So a passing tensor refutes it if
# distance(tensor, fault) > REFUTING_FACTOR * distance(tensor, reference) + REFUTING_SHARE * size.
REFUTING_FACTOR, REFUTING_SHARE = 3, 0.02
# The kernel must have moved from the reference by as much as the fault does. A slice refutes the
# fault if that amount is off by this share, and by this many standard errors.
WRONG_AMOUNT, AMOUNT_SIGMAS = 0.5, 4
# That is tested only where the fault moves the values by this many deviations, in rms.
LEAST_EFFECT = 0.5
# A fault is preferred to a plain gain if it leaves under this share of the gain's distance, or if
# it is of a kind that rescales results and the gain is over CLEAR_GAIN from 1.
BEATS_GAIN, CLEAR_GAIN = 0.8, 0.05

# Causes that need no knowledge of the operation

# Fewer elements than this match too many patterns by chance, so no cause is claimed for them.
FEWEST_ELEMENTS = 8
# Many faults look like a gain this close to 1, so such a gain must explain every failing slice.
SLIGHT_GAIN = 0.1
# In a slice of so few rows, as in decoding, a gain cannot be told from a row's wrong normaliser.
FEW_ROWS = 4
# Gains of two tensors that differ by less than this share are reported as one.
SAME_GAIN = 0.005
# A fitted gain is matched to a known factor, such as a descale, if it is within this share of it.
SAME_FACTOR = 0.012
# The share of a set of elements that counts as nearly all of it.
NEARLY_ALL = 0.9
# 16 misplaced rows are traced to their source first, and 512 only if that finds one. Each costs a
# product with the whole tensor.
ROWS_TRACED = (16, 512)
# A row holds another's values if it is within this many deviations of them, in rms.
SAME_ROW = 1.5
# Errors under this share of the values' size could come from a rounding that the reference was
# not told of, so the report shows the reference's hint about it.
LIKE_ROUNDING = 0.5
