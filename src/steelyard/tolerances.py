"""Numerical tolerances, each with its derivation. docs/proofs.md shows where they enter the bounds.

ε is the spacing of floats at 1. One operation has a relative error of at most ε/2.
"""

import sys

import numpy as np

EPS = sys.float_info.epsilon

# === The proof of convex fits.

# --- The definition of `optimal`. Nothing else is allowed for: every rounding error below is charged to the gap

RELATIVE_GAP = 1e-9
OUTCOME_ULPS = 4

# --- Rounding errors in float64

# A prediction, relative to Σ|column·parameter|: each term takes a centring, a product and an addition (3·ε/2), and a
# derived column a few operations more. The additions' errors do not align across rows, so none grows with the width.
PREDICTION_ROUNDING = 4 * EPS
# The cross-products are of centred columns, so a parameter's size enters only through one dot product in long double,
# where it has more digits. ε/8 rather than its own ε/2048 keeps predictions in floats good to a few times RELATIVE_GAP.
CENTERED_ROUNDING = EPS / 8 if np.finfo(np.longdouble).eps < EPS else PREDICTION_ROUNDING
# A component of the gradient, relative to Σ|column·slope|: the above, and as much again for the slope and the sum.
GRADIENT_ROUNDING = 8 * EPS
# A sum of non-negative terms, taken in tiles and blocks. Errors of ε/2 that add as a random walk reach this only in a
# run of 128² terms. It also covers the rounding of each loss and weight, and the division and root of the aggregate.
SUM_ROUNDING = 64 * EPS
# A sum of products of any sign, relative to the sum of their magnitudes: ε/2 for each of the 128 rows of a tile, the
# 512 tiles of a batch, and over a thousand batches.
TILED_SUM_ROUNDING = 1024 * EPS
# The sum of squares is taken from the cross-products, with no second pass, if that uses a tenth of the gap at most.
MOMENTS_ROUNDING = RELATIVE_GAP / 10
# Reported parameters satisfy a constraint to this share of its terms: a dot product of 900 terms at ε/2 each.
# The bound does not rely on it, since it charges the distance to an exactly feasible point.
CONSTRAINT_ROUNDING = 1e-13
# A whitened design is orthonormal to about ε·condition, and the rounding of a prediction is 4·ε·condition of its size.
# Past this condition number that is ten times RELATIVE_GAP, so the design is preconditioned before any solver runs.
MAX_FLOAT_CONDITION = 1e7
# If w/|y| underflows and w·y² is finite, then w < 1e-102. Even 10¹⁰ such records are below RELATIVE_GAP of this total.
MAX_TOTAL_WITH_SLOPE_UNDERFLOW = 1e-80
# Multipliers are solved for again in fractions if the rounding of their sum exceeds this share of the loss's gradient.
MULTIPLIER_CANCELLATION = 1e-13

# --- Higher precision

# The relative error of a value from `evaluate_precisely`: a few roundings of the result.
PRECISE_ROUNDING = 4 * EPS
# A double-double operation is accurate to 2⁻¹⁰⁴ (Joldes, Muller and Popescu 2017). This allows for 16 of them.
DOUBLE_DOUBLE_ROUNDING = 2.0**-100
# Relative to the outcomes, a residual needs no digits below this. It is 2¹⁰ times the above, so that double-double
# suffices unless terms cancel, and 2⁻⁴⁰ of the outcomes' own allowance.
RESIDUAL_RESOLUTION = 2.0**-90
# Under a link, a relative error in η changes a loss by up to |η| times as much, and exp underflows past 745.
LINKED_PRECISE_ROUNDING = 745 * PRECISE_ROUNDING
# Parameters keep their extra digits if Σ|column·parameter| exceeds the outcomes by this factor: a float prediction
# would then lose more than two digits.
MAX_CANCELLATION = 100.0
# A column is far from 0 if its magnitude exceeds its range by this factor. A quadratic in it then cancels as above.
DISTANT_ORIGIN_RATIO = MAX_CANCELLATION**0.5
# In a perfect fit, a parameter is first tried as the simplest fraction within this share of the prediction.
SIMPLE_FRACTION_RADIUS = 64 * EPS
# The middle of a range of optima is the canonical one, unless its terms cancel by more than half the digits of a float.
MAX_CANONICAL_CANCELLATION = 1e8

# --- Dependent columns

# A column is replaced by its residual on the others if that is less than this share of it. The second is for large
# designs with many such columns, which are slow to evaluate; it leaves the condition number below MAX_FLOAT_CONDITION.
PRECONDITIONING_THRESHOLD, LARGE_PRECONDITIONING_THRESHOLD = 1e-3, 1e-6
# The backward error of Householder QR in a column, relative to its norm (Higham 2002, section 19.3), in practice.
QR_ROUNDING = 64 * EPS
# An input's own rounding: spreadsheets write 15 significant digits, which is a relative error of up to 5e-15.
INPUT_ROUNDING = 24 * EPS
# It counts for at most this share of the column's range, so that distinct timestamps stay distinct.
MAX_INPUT_ROUNDING_OF_RANGE = 1e-3
# A difference is a multiple of its operands' last place. An operand is taken to be at least this share of the column's
# geometric mean, which leaves a residue of at most 10 significant bits below INPUT_ROUNDING.
MIN_OPERAND_SHARE, MAX_RESIDUE_BITS = 1 / 16, 10
# A larger number with so few bits, such as 3 or 0.125, is data. Operands of up to 10⁸ leave residues below this.
MAX_CANCELLATION_RESIDUE = 2.0**-20
# If a column is a difference of values of one scale, the mean of (its geometric mean / |value|) exceeds this with a
# probability of about its reciprocal. Beyond it, the small values have a scale of their own.
MAX_MEAN_CANCELLATION = 1e3
# A term below this share of a combination fits only noise: √ε is midway in digits between a copy and its rounding.
MIN_COPY_SHARE = EPS**0.5
# Powers and products of an input that is R ranges from 0 amplify its rounding, a square by R. Columns are dependent
# only while that stays below this share of what they must resolve: for a square, up to R = 10⁵.
MAX_AMPLIFIED_ROUNDING = 1e-6
# A combination that is zero on two rows is flat between them if it is within this share of its terms and of their
# sensitivity to the inputs. Rounding at the ends gives INPUT_ROUNDING, and this allows for evaluation in floats.
FLAT_CHORD_ROUNDING = 2 * INPUT_ROUNDING
# A test in floats takes a combination for zero at about 100·ε of its terms. It resolves one of this share, with a
# margin of 40. The square of an input that is R ranges from 0 leaves 1/(50·R²), so this is reached at R = 10⁵.
MIN_RESOLVED_SHARE = 1e-12
# A column whose range is no more than this share of its values, which is two to four floats, is constant.
CONSTANT_RANGE = 2 * EPS
# Integers have no rounding. A combination of them is zero if it is below the resolution of double-double arithmetic.
INTEGER_ROUNDING = RESIDUAL_RESOLUTION
# An identity such as log(2x) − log(x) − log(2) is not sensitive to its inputs, and holds if 120 digits cancel.
IDENTITY_ROUNDING = 2.0**-400
# Those two are relative to terms that may cancel, so they are capped at this share of each input's resolution. The cap
# takes a slower arithmetic than double-double only where the terms exceed an input by over 2²⁰.
PRECISE_DEPENDENCE_ERROR = 2.0**-20

# --- Curvature

# An eigenvalue of a Hessian below this share of the largest is not resolved: SUM_ROUNDING, with a margin of 70.
FLAT_CURVATURE = 1e-12
# A record with curvature moves along such a direction by at most √FLAT_CURVATURE of its norm. This has a margin of 100.
FLAT_MOVEMENT = 1e-4
# Curvature is bounded over this many Newton steps. The bound needs 2, so the curvature may fall eightfold within them.
TRUST_RADIUS_STEPS = 16.0
# Newton's method stops at this gradient, relative to its terms. The gap is then about its square.
NEWTON_GRADIENT = 1e-9

# --- Verification

# The usual error of a total of residuals that were evaluated in higher precision: ε/2 each for the residual, the loss,
# the weight and the sum. A saved lower bound is refused unless it is this far below the recomputed total.
RESIDUAL_SUM_ROUNDING = 2 * EPS
# A gap is reported this much wider. Its rounding terms depend on the origin by under 1%, and on the order of the rows
# by about ε of the 8ε that is charged for the gradient.
REPORTED_GAP_MARGIN = 0.25
# A lasso's gap is linear in its slopes, so another order of summation can change it by a few times.
PENALIZED_GAP_MARGIN = 3.0
# A fit charges this many times the error of a null column. In another row order `verify` finds other coefficients,
# whose error was seen to be over twice as large.
NULL_ERROR_MARGIN = 4.0

# === Designs and scalings.

# --- Choosing a factorisation

# Cross-products square the condition number, so a Cholesky factor is orthonormal to ε·condition². Up to this condition
# number that is 2e-8, which keeps half the digits. Beyond it, the whitening comes from a QR factorisation.
MAX_CHOLESKY_CONDITION = 1e4
# A sparse column is centred after its products are taken if its shift is at most this share of its sum of squares.
# The cancellation then costs two bits at most.
MAX_SPARSE_SHIFT_SHARE = 0.75
# Centring leaves an error of ε times the uncentred norm. Below this share of it, a column keeps fewer than 7 digits.
MIN_CENTERED_NORM_RATIO = 1e-9
# Squares underflow below 1e-308. A norm of this size has a square 28 digits above that, so lost terms do not count.
MIN_COLUMN_NORM = 1e-140
# Applying a whitening to sums, not to rows, amplifies their rounding by condition², as in a Cholesky factor.
MAX_IMPLICIT_CONDITION = MAX_CHOLESKY_CONDITION

# --- Null directions

# An entry of a null vector, per unit of condition: the backward error of QR in two columns, with a margin of 2.
NULL_VECTOR_ROUNDING = 4 * QR_ROUNDING
# That bound is pessimistic in ill-conditioned designs. An empirical cap keeps real coefficients of unit columns.
MAX_NULL_COEFFICIENT_ROUNDING = 1e-4
# The same cap relative to a null direction's largest term. It equals NULL_VECTOR_ROUNDING at a condition of 2e4.
MAX_NULL_DIRECTION_ROUNDING = 1e-9
# A singular value or component of unit vectors in θ that counts as zero: QR_ROUNDING at a condition of 7e3.
SUBSPACE_TOLERANCE = 1e-10

# --- Projection onto constraints

# A slack below this share of the constraint's tolerance is zero: 1e-15 of its terms, or 9 roundings.
ZERO_SLACK_RATIO = 1e-2
# A component of a least-squares correction, relative to itself: ε at a condition of 5e5.
CORRECTION_ROUNDING = 1e-10
# The same, relative to the largest component: 9 roundings.
CORRECTION_NORMWISE_ROUNDING = 1e-15
# Beyond this condition number, a correction of single parameters can move predictions 100 times as far as the shortest
# correction in θ, so that one is made first.
MAX_PARAMETER_PROJECTION_CONDITION = 100.0

# --- Residuals of least squares. Float64 is used if all three hold, and extended precision otherwise

# Whitening amplifies the gradient's rounding by the condition number: here to 2e-12 of its terms.
MAX_FLOAT_RESIDUAL_CONDITION = 1e4
# The minimum is estimated as a difference of sums of squares. At this share of them it keeps five digits.
MIN_FLOAT_RESIDUAL_RATIO = 1e-9
# The residuals' norm exceeds the predictions' rounding by this factor, which then uses 2% of RELATIVE_GAP.
MIN_RESIDUAL_TO_ROUNDING = 1e11

# --- Recession directions

# The margin of a unit row along a unit direction, per unit of condition: a sum's rounding, amplified by the whitening.
MARGIN_ROUNDING = 64 * EPS
# Its floor, since the direction comes from a subspace that is resolved no better.
MIN_MARGIN = SUBSPACE_TOLERANCE

# === Exact mode, prediction and standard errors.

# --- Exact mode

# A float optimum is first tried as a short fraction within this relative distance: 450·ε, the forward error of a
# well-conditioned solve. It only selects the exact solver's starting point.
EXACT_START_RADIUS = 1e-13
# The floats in an exact result match its fractions to this relative error. Each is a few roundings from its fraction;
# the value also divides by a float sum of weights, which is good to SUM_ROUNDING. This has a margin of 70.
EXACT_DISPLAY_ROUNDING = 1e-12

# --- Prediction

# A prediction is estimable if its derivative along each null direction is below this share of its terms. That is
# about √ε, midway in digits between the rounding of a null vector and a derivative of order 1.
ESTIMABILITY_TOLERANCE = 1e-8
# It shrinks with an input's range over its magnitude, to no less than this: ten times the rounding of two inputs, and
# under a millisecond in a Unix timestamp.
MIN_ESTIMABILITY_TOLERANCE = 20 * INPUT_ROUNDING
# It also stays above the largest share on any fitted row by this factor, which allows for extrapolation.
ESTIMABILITY_MARGIN = 100.0
# For a curve the scale is the whole prediction, and the null direction is that of an approximate optimum, so the
# tolerance is wider by this factor.
NONLINEAR_ESTIMABILITY_FACTOR = 1e3

# --- Standard errors

# A record has leverage 1 if det(I − H) is below this. H is computed from a Hessian, so its error is ε times the
# Hessian's condition number; this allows for one of about 10⁶.
UNIT_LEVERAGE_TOLERANCE = 1e-9
# Where the Hessian is the identity, records of leverage 1 contribute eigenvalues of order 1, and the rest are
# rounding errors. The threshold is about √ε, midway in digits.
UNIT_LEVERAGE_EIGENVALUE = 1e-8
# A residual below this share of the root-mean-square prediction is an interpolated record's: the error of a vertex
# whose basis has a condition number of up to 5·10⁵.
ZERO_RESIDUAL_TOLERANCE = 1e-10

# === Convex solvers. These decide which point is proposed, never whether it is accepted as optimal.

# --- Least squares

# A step changes the sum of squares by its squared norm. Relative to √total, this one changes it by 1e-26, and is about
# the rounding of a gradient summed over 10⁵ records (√n·ε), so another pass would not improve on it.
NEGLIGIBLE_REFINEMENT_STEP = 1e-13
# A step below this share of √total changes the total by 1e-14, which is within SUM_ROUNDING, so the quadratic model
# replaces another pass. Up to this condition number the model's relative error, ε·condition, is far below RELATIVE_GAP.
EXTRAPOLATED_REFINEMENT_STEP, MAX_EXTRAPOLATION_CONDITION = 1e-7, 1e4

# --- Newton's method

# The relative rounding of a total or a gradient as Newton's method sees it: 45·ε, a little inside SUM_ROUNDING.
NEWTON_ROUNDING = 1e-14
# The relative gradient at which a sample's fit stops. Sampling error is 1/√rows, which is this much at 40,000 rows.
SAMPLE_GRADIENT = 0.005
# The least share of a bracket by which a line search moves from length 0, so that one trial cannot underflow.
MIN_LINE_SEARCH_FRACTION = 1e-6
# A constraint stays active along a unit direction that leaves it more slowly than this: 10·LP_FEASIBILITY.
ACTIVE_CONSTRAINT_RATE = 1e-9

# --- Linear programs, on rows of unit norm

# The smallest values that HiGHS accepts for `small_matrix_value` and for its feasibility tolerances.
LP_SMALL_COEFFICIENT, LP_FEASIBILITY = 1e-12, 1e-10
# A relative movement below 10·LP_FEASIBILITY may be the program's own error.
LP_RESOLUTION = 1e-9
# Bounds in one program differ by at most this factor, so the nearest is still 1,000·LP_FEASIBILITY of the farthest.
LP_DISTANCE_SPAN = 1e7

# --- Quadratic programs, with the Hessian scaled to a largest diagonal entry of 1

# Added to the diagonal, so that rounding of 45·ε cannot make the Hessian indefinite.
QP_RIDGE = 1e-14
# The weight of the proximal term for a singular Hessian: about √ε, which balances conditioning against convergence.
QP_PROXIMAL_WEIGHT = 1e-7
# Below this eigenvalue a solve keeps fewer than five digits (ε / 1e-11), so the Hessian is treated as singular.
QP_SINGULAR_EIGENVALUE = 1e-11
# DAQP's feasibility tolerances, tried in turn: 45·ε, then up to about √ε, since dependent rows disagree by rounding.
QP_FEASIBILITY_LEVELS = (1e-14, 1e-11, 1e-8)
# DAQP's threshold for a zero pivot: ε/2, which is below QP_RIDGE.
QP_ZERO_PIVOT = 1e-16
# Proximal iterations end when the proximal term's gradient is below the second, which under QP_PROXIMAL_WEIGHT is a
# change of 1e-12 in the step. Under QP_RIDGE alone the first is added, which accepts any step up to 10 at once.
QP_RIDGE_RESIDUAL, QP_PROXIMAL_RESIDUAL = 1e-13, 1e-19
# A relative residual of the KKT conditions above 10 times the loosest feasibility level is a failure of floating point.
QP_KKT_RESIDUAL = 1e-7
# Feasibility is held to this share of that, which makes 1e-11: the middle feasibility level.
QP_FEASIBILITY_SHARE = 1e-4

# --- Piecewise-linear problems

# The rounding of a residual relative to its own target, which may be far above the typical one: 9·ε.
TARGET_ROUNDING = 2e-15
# A residual counts as zero below this share of the typical prediction, which is the error of a vertex whose basis has
# a condition number of 4,500. The share is capped relative to the typical residual, so that few others count as zero.
VERTEX_ROUNDING, MAX_ZERO_RESIDUAL_SHARE = 1e-12, 1e-5
# Targets are perturbed by this share of the median residual, about √ε: far from both rounding and the gaps between
# residuals. The perturbation is also at least this many times the tolerance for a zero residual.
RELATIVE_PERTURBATION, MIN_PERTURBATION_MARGIN = 1e-7, 1e3
# The slope of a constraint's exact penalty, relative to the sum of all other slopes. It must exceed every multiplier,
# and leaves the other slopes seven digits when they are added to it.
PENALTY_SLOPE = 1e9
# A row at a smaller cosine to an edge is no pivot: the updated inverse would keep fewer than five digits (ε / 1e-11).
MIN_PIVOT = 1e-11
# An edge is flat if its slope is below this share of Σ|dual|·‖row‖: 18·ε, about twice GRADIENT_ROUNDING. The second,
# for a retry, allows for a basis with a condition number of 500.
FLAT_EDGE_SLOPE, RELAXED_FLAT_EDGE_SLOPE = 4e-15, 2e-12
# The search for an initial basis never refactorises, so it takes √ε as both the least pivot and a flat edge's slope.
CRASH_BASIS_TOLERANCE = 1e-8
# A line search stops at a kink that cancels the slope to this share: the rounding of a running sum of 4,500 terms.
KINK_SLOPE_ROUNDING = 1e-12
# The sum of the duals is updated in place only if that cancels at most three digits.
MAX_DUAL_CANCELLATION = 1e3
# A constraint is active at a vertex if its slack is below this share of ‖row‖·‖θ‖: 10·VERTEX_ROUNDING.
ACTIVE_CONSTRAINT_SLACK = 1e-11
# In fractions, a perturbation of up to 2⁶³ is divided by the first, and a penalty has the second for its slope. Both
# stand for infinite quantities; the exact certificate rejects the result if the data need more digits than these.
EXACT_PERTURBATION_DIVISOR, EXACT_PENALTY_SLOPE = 10**80, 10**200
# At a start from floating point, a residual below this share of the mean may be exactly zero: RELATIVE_GAP.
EXACT_START_RESIDUAL = 1e-9
# For the same reason, a residual within one part in this many of the end of a quadratic piece may be on that piece.
EXACT_PIECE_RESOLUTION = 10**9
# A penalised piecewise-linear loss is smoothed this many bits below the largest outcome: those of the outcome's float,
# of weights that differ by 1e20, and of RELATIVE_GAP. Iterates keep that, and 350 more for terms that cancel.
EXACT_ENVELOPE_BITS, EXACT_ITERATE_BITS = 160, 512

# --- The set of optima

# A dual or multiplier within this share of its bound is at the bound, and so is a residual at the end of a quadratic
# piece. Moving off it changes the total by no more than RELATIVE_GAP allows.
COMPLEMENTARITY = 1e-9
# A unit step moves a typical prediction by 1/√Σw. This share of that is zero, as in `compute_null_space`.
NEGLIGIBLE_PREDICTION_RATE = 1e-10
# Unit rows are parallel if their projections on a random vector agree to this many decimals: LP_SMALL_COEFFICIENT.
PARALLEL_ROW_DECIMALS = 12
# An end of a range below this share of the parameter is a zero that cancellation has left: CONSTRAINT_ROUNDING.
RANGE_END_ROUNDING = 1e-13
# Eigenvalues of a whitened Gram matrix are at most 1. Below the first, 450·ε, one is rounding. A sample's is trusted to
# be positive only above the second, which is its square root with a margin of 3.
GRAM_RANK_THRESHOLD, SAMPLE_GRAM_RANK_THRESHOLD = 1e-13, 1e-6

# === Fits that are not convex
#
# S is the scale of the objective (twice the total under squared loss), G the Gauss–Newton metric and η the prediction:
# see certificates/local_optimality.py. The tolerances of the check decide a status. Those of the solvers only decide
# what is proposed.

# --- Rounding error

# Relative error of a prediction. It is a few operations of ε/2 each, or library functions good to one unit.
CURVE_ROUNDING = 4 * EPS
# Rounding the parameters moves η by ε·Σ|θⱼ|·|∂η/∂θⱼ|, which a claim could inflate at will. So the check caps it at
# this share of the outcomes' range. A location on millisecond timestamps is resolved to 2.4e-4, which is this share of
# a peak 10 ms wide.
ROUNDING_CAP_SHARE = 2.5e-5
# The cap for constant outcomes, relative to η: about 1,000 times CURVE_ROUNDING, for terms that cancel.
MIN_ROUNDING_CAP = 1e-12
# Rounding estimates are first order, so every comparison allows this multiple of them.
ROUNDING_SAFETY_FACTOR = 4
# Keeps a denominator positive. Its square is still a normal float.
TINY_DENOMINATOR = 1e-100
# The same where the quotient is never squared: just above the smallest normal float, 2.2e-308.
TINY_LENGTH = 1e-300
# Outcomes between this and its reciprocal have squares within 1e±240, which leaves 68 decades for weights and sums.
MIN_OUTCOME_MAGNITUDE = 1e-120

# --- The check

# The most that a Newton step may still gain, over S: a tenth of LOCAL_VALUE_TOLERANCE.
NEWTON_DECREMENT_TOLERANCE = 1e-10
# Totals that differ by less than this share are equal. It is the relative gap that `optimal` allows.
LOCAL_VALUE_TOLERANCE = 1e-9
# A claimed value may also be off by the effect of moving each outcome by this many units in the last place.
LOCAL_OUTCOME_ULPS = 4
# Eigenvalues of G, scaled to a unit diagonal, have an absolute error of about p·ε, which is 1e-14 at p = 45.
NULL_EIGENVALUE_TOLERANCE = 1e-14
# Curvature relative to G that counts as zero. About √ε, since whitening amplifies the Hessian's rounding error.
ZERO_CURVATURE_TOLERANCE = 1e-8
# Negative scaled curvature that shows a saddle along a null direction of G. A point that passes the first-order test
# may be √NEWTON_DECREMENT_TOLERANCE from a valley of minima, which gives a curvature of that size.
SADDLE_CURVATURE_TOLERANCE = 1e-5
# Relative change of a Jacobian column across the Newton step. Towards a minimum it is O(step), about 1e-5. On a slope
# that flattens towards infinity it is O(1). This lies between.
JACOBIAN_DRIFT_TOLERANCE = 1e-2
# A Jacobian column is significant if it exceeds, by this factor, what rounding its own parameter changes it by.
SIGNIFICANT_COLUMN_RATIO = 100
# Scaled components of a null direction below this are error: a little over √NULL_EIGENVALUE_TOLERANCE.
NULL_COMPONENT_TOLERANCE = 1e-6
# Singular values of unit rows that count as zero. Between ε and √ε, so rounding never separates duplicate rows.
KINK_RANK_TOLERANCE = 1e-10
# A point lies on a kink within this many rounding errors. The solver lands on a kink by a linear solve, whose error
# is a moderate multiple of that of one evaluation.
KINK_ROUNDING_FACTOR = 64
# It also does if moving onto the kink changes the total by this share of S: 1% of NEWTON_DECREMENT_TOLERANCE.
KINK_TIE_TOLERANCE = 1e-12
# Floor on the eigenvalues of scaled G while subgradients are chosen, which keeps the condition number at 1e5.
SUBGRADIENT_EIGENVALUE_FLOOR = 1e-10
# Stopping tolerance of that bounded least-squares problem, whose terms are scaled to 1: about 50·ε.
SUBGRADIENT_SOLVER_TOLERANCE = 1e-14
# Its residual that counts as solved: 1% of NEWTON_DECREMENT_TOLERANCE.
SUBGRADIENT_RESIDUAL_TOLERANCE = 1e-12
# A subgradient this share of its range from both ends is interior, so its kink binds. Far above the solver's error.
INTERIOR_SUBGRADIENT_TOLERANCE = 1e-9
# Margins of the first attempt, which looks for interior subgradients: a share of a finite range, and an absolute
# margin for a multiplier. Both exceed INTERIOR_SUBGRADIENT_TOLERANCE at least 100 times.
SUBGRADIENT_RANGE_MARGIN = 1e-3
MULTIPLIER_MARGIN = 1e-7
# Relative distances at which the objective is probed. Along a degenerate direction a term of order 1, 2 or 4 must
# exceed LOCAL_VALUE_TOLERANCE at one of them. Beside a kink the change is linear, so shorter ones serve.
DEGENERATE_PROBE_DISTANCES = (1e-6, 1e-4, 1e-2)
KINK_PROBE_DISTANCES = (1e-7, 1e-5)
# Multiples of a verdict's tolerance by which totals may rise along a path to infinity, each point of which is an
# inexact refit. The search is the stricter, so that what it finds verifies.
DIVERGENCE_SEARCH_FACTOR = 30
DIVERGENCE_CHECK_FACTOR = 100
# Relative change of the total, on leaving centred parameters, that shows the original ones cannot represent the
# curve. Rounding within ROUNDING_CAP_SHARE changes it far less; overflow and underflow change it by O(1).
REPRESENTATION_TOLERANCE = 1e-3

# --- Locating kinks

# Relative offset at which one-sided slopes are taken: 450·ε, so that rounding cannot change the side.
KINK_SIDE_OFFSET = 1e-13
# Relative distance beyond which a point is clearly to one side of a kink: ten times KINK_SIDE_OFFSET.
KINK_AWAY_TOLERANCE = 1e-12
# Relative change across a kink, beyond what the slopes explain, that is a jump. A loss is evaluated at a converged
# root. An equation is evaluated at a linearised one, which is less accurate.
LOSS_JUMP_TOLERANCE = 1e-12
EQUATION_JUMP_TOLERANCE = 1e-9
# Residuals below this share of η are rounding error (about 4·ε), so they do not set a secant's curvature.
SECANT_RESIDUAL_FLOOR = 1e-15

# --- Solvers. A descent stops once its predicted gain is below its tolerance times S.

# Enough to order basins, and to start Newton's method, which then squares the error at each step.
COARSE_DESCENT_TOLERANCE = 1e-5
# Parameters to about 1e-4 of their scale, within DUPLICATE_POINT_TOLERANCE.
SCREENING_DESCENT_TOLERANCE = 1e-8
# As accurate as the check asks, for starts that a later stage finishes.
CANDIDATE_DESCENT_TOLERANCE = NEWTON_DECREMENT_TOLERANCE
# Totals along a path to infinity, to 1% of LOCAL_VALUE_TOLERANCE.
DIVERGENCE_DESCENT_TOLERANCE = 1e-11
# 1% of NEWTON_DECREMENT_TOLERANCE: the finalists of a search.
FINALIST_DESCENT_TOLERANCE = 1e-12
# Final Newton steps leave parameters accurate to the square root of these: 7 digits where each step is a pass over
# the data, 9 for groups solved together, and 12, beyond NIST's 11, for one fit in memory.
STREAMED_NEWTON_TOLERANCE = 1e-14
BATCHED_NEWTON_TOLERANCE = 1e-19
IN_MEMORY_NEWTON_TOLERANCE = 1e-24
# Points whose parameters all agree to this share are one optimum: ten times the error left by screening.
DUPLICATE_POINT_TOLERANCE = 1e-3
# A round of restarts must improve the total by this share for another to follow: ten times the coarse tolerance.
RESTART_IMPROVEMENT_TOLERANCE = 1e-4
# Totals within this share are tied after a coarse descent: ten times its tolerance on S, which is twice the total.
COARSE_TIE_TOLERANCE = 2e-4
# The fraction of a standard error within which one model reproduces another. Rounding gives under 1e-7 for a design
# of condition number 1e9, and a mismatch of 1e-5 standard errors cannot change a test.
NESTING_TOLERANCE = 1e-5
# A step is accepted if it gains this share of the predicted gain, as in MINPACK (Moré, 1978).
MIN_GAIN_RATIO = 1e-4
# An unchecked Gauss–Newton step is taken only if it predicts a gain below this share of S, where the quadratic model
# holds. A sample of 32,768 rows leaves a gain of about p/32,768.
UNCHECKED_STEP_TOLERANCE = 1e-3
# Damping of a matrix with a unit diagonal. Below 4·ε it is lost in rounding. Above the maximum, steps are too.
MIN_DAMPING = 1e-15
MAX_DAMPING = 1e12
# A point of a profile is solved to this share of the threshold, which leaves a limit with about seven digits.
PROFILE_DESCENT_TOLERANCE = 1e-7
# A profile is traced only where rounding is below this share of its threshold and of its half-width. An interval that
# is narrower than that is so short that the model is linear across it.
PROFILE_ROUNDING_SHARE = 1e-6
# SQP stops at a predicted gain of about 4·ε·S, and its last step may lose a hundred times that to land on the kinks.
SQP_GAIN_TOLERANCE = 1e-15
SQP_FINAL_STEP_TOLERANCE = 1e-13
# Floor on the eigenvalues of scaled G in SQP: ten times NULL_EIGENVALUE_TOLERANCE, so rounding sets no step.
SQP_EIGENVALUE_FLOOR = 1e-13
# Scaled distance within which a step of the subproblem lies on a kink, and on a constraint before the penalty's
# weight. Both are far above the error that INTERIOR_POINT_GAP_TOLERANCE leaves.
SQP_KINK_TOLERANCE = 1e-10
SQP_CONSTRAINT_TOLERANCE = 1e-11
# Duality gap of that subproblem, whose objective is scaled to 1: below ε, so it stops at the limit of rounding.
INTERIOR_POINT_GAP_TOLERANCE = 1e-17
# Keeps its start interior where a term's row is zero: negligible beside 1, and far above the final gap.
INTERIOR_POINT_START_FLOOR = 1e-12
# Relative finite-difference step for the rounding of centred parameters: 256·ε gives two digits, and k·origin < 700
# keeps exp(k·origin) linear across it.
CENTERING_DIFFERENCE_STEP = 2.0**-44

# === Penalised fits.

# A column or an outcome is shifted if its mean exceeds its standard deviation by this factor. Otherwise the intercept
# cancels at most this much of a prediction, which is below MAX_CANCELLATION.
MAX_UNSHIFTED_MEAN = 30.0
# A sum of n non-negative terms errs by n·ε/2 at most. That is charged in full, up to this share of RELATIVE_GAP.
MAX_LONG_SUM_ROUNDING = RELATIVE_GAP / 10
# The gap is about the total times the largest slope of a lasso coordinate, relative to its penalty.
LASSO_STATIONARITY = RELATIVE_GAP / 5
# Elsewhere the gap is quadratic in the slope. This is relative to the slope's terms, and leaves parameters 7 digits.
SMOOTH_STATIONARITY = 1e-8
# Added to a unit diagonal, so that a singular active set has a solution. It exceeds the rounding of a Cholesky factor.
ACTIVE_SET_RIDGE = 1e-13
# An explicit inverse is updated only while this bounds its scaled diagonal, which leaves its solutions six digits.
MAX_INVERSE_CONDITION = 1e9
# Within this change of η, a loss with |f‴| ≤ f″ keeps half its curvature: exp(−2/4) > 1/2 covers the multinomial too.
LINKED_CURVATURE_RADIUS = 0.25
# The same radius for a loss of the residual, relative to a typical slope. Few records then have a kink within it.
RESIDUAL_CURVATURE_RADIUS = 1e-3
# A lasso coordinate at 0 is projected with the active ones if its gradient is within this share of its penalty.
NEARLY_ACTIVE = 1e-6
# An extrapolated residual below this share of the smoothing width is a tie. The extrapolation's error is far smaller.
SMOOTHING_TIE = 1e-4
# Duals are sought once the values of two extrapolations agree to this share.
SMOOTHING_AGREEMENT = 1e-8
# The first strength of a path is this far above the one at which a parameter leaves 0, so that rounding cannot free it.
FIRST_STRENGTH_MARGIN = 1e-9

# === Global search.

# NumPy's exp, log, power and trigonometric functions are tested to within 4 units in the last place.
ELEMENTARY_ROUNDING = 4 * EPS
# Covers the rounding of the few operations that compute a remainder or a slope, with a wide margin. It multiplies only
# quantities that vanish with the box's width.
REMAINDER_INFLATION = 2.0**-45
# Above every absolute error of an underflow, and not itself subnormal, which would be slow.
UNDERFLOW_BOUND = 1e-300
# The error that underflow may leave in a prediction: far below any outcome whose square is a float. With the bound
# above, every row in the tail of a tall sigmoid would take ball arithmetic.
PREDICTION_UNDERFLOW = 1e-250
# These three affect how tight a box's bound is, and never its validity. The ridge keeps a Hessian with a unit diagonal
# positive definite after rounding. The floor keeps a parameter that has no effect from being scaled without limit.
BOX_RIDGE = 1e-13
BOX_SCALE_FLOOR = 1e-8
BOX_FEASIBILITY = 1e-10
# A narrower side, relative to its ends, has a remainder far below rounding. Beside 0, the count ends the bisection.
BOX_RESOLUTION = 1e-12
MAX_BISECTIONS = 80
# Of the gap that `optimal` allows, the search may leave the first share open. The second is taken off the claim,
# so that a machine that rounds differently verifies it.
GLOBAL_GAP_SHARE = 0.8
GLOBAL_REPLAY_SHARE = 0.1

# === cvar and worst_group.

# The solver's objective is scaled to about 1.
MINIMAX_GAP = 1e-13  # far enough below RELATIVE_GAP that rounding the duals to 0 or 1 keeps the proof
MINIMAX_REGULARIZATION = 1e-15  # keeps the Newton system regular under dependent columns or constraints
# Each attempt at a proof: how near 0 or 1 a dual is rounded, and its relative perturbation. The coarsest
# rounding gives the shortest proof. A perturbation loosens the bound by a part of itself.
TAIL_ROUNDINGS = ((1e-6, 0.0), (1e-6, RELATIVE_GAP / 3), (1e-6, 2 * RELATIVE_GAP), (1e-10, 0.0), (0.0, 0.0))
# An interior point leaves a lasso coordinate at about MINIMAX_GAP, or at its root if the optimum is degenerate. Terms
# below each of these shares of a prediction are set to 0 in turn, until the point is proved.
TAIL_ZERO_SHARES = (1e-6, 1e-9, 1e-12, 0.0)
TAIL_STRENGTH_MARGIN = 1e-4  # as FIRST_STRENGTH_MARGIN, for duals that may be good only to √MINIMAX_GAP
# A penalised fit drops a column that is dependent in the reweighted records alone, and is charged up to
# 4·QR_ROUNDING times the condition number of all the records. Past this one, that could exceed RELATIVE_GAP.
MAX_TAIL_CONDITION = 1e4
TAIL_THRESHOLD_BAND = 1e-6  # a loss within this share of the value of the threshold might cross it in `verify`

# === Absorbed categories.

# A term of a dependence below this share of the dependent column is rounding error.
MIN_DEPENDENCE_SHARE = 1e-7
# As PRECISE_DEPENDENCE_ERROR, in floats. An error of ours cannot then hide a difference of 1 between integers.
FLOAT_DEPENDENCE_ERROR = 1e-2
# A projection on several categories may also err by this multiple of a row's rounding. An outlier can cause more.
MAX_PROJECTION_ERROR_RATIO = 1e6
# As MAX_MEAN_CANCELLATION, for a sum of effects that has one sign. Uniform values from 0.001 to 1 give 2.6.
MAX_UNCENTERED_SCALE_RATIO = 10.0

# === Comparisons, intervals and calibration. None of these enters a certificate.

# Bounds the relative rounding error of a long sum. Values that differ by less are tied.
TIE_TOLERANCE = 1e-12
# The variance of a difference is computed by subtraction, with an error of about 45·ε of the two variances. Its root
# is 1e-7, and ten times that is the error allowed for in the standard error.
PAIR_VARIANCE_ROUNDING = 1e-14
PAIR_STDERR_ROUNDING = 1e-6
# Relative finite-difference step for the slope of a gate's acceptance boundary, which needs only a few digits.
GATE_DIFFERENCE_STEP = 1e-6
# Keeps a score test's limit that is an outcome's value inside the interval despite rounding.
LIMIT_PADDING = 1e-12
# Breaks ties among the residuals of a score test, relative to their mean size.
SCORE_TEST_PERTURBATION = 1e-7
# A record whose residual has less than this share of the noise variance has leverage 1, and shows no scatter.
MIN_RESIDUAL_SHARE = 1e-6
# Scatter below this share of the signal is rounding error: the standards lie exactly on the curve.
MIN_RELATIVE_SCATTER = 1e-12
# A count or a nominal value within this of an acceptance limit meets it, since 2/3 and a dilution are rounded.
CRITERIA_ROUNDING = 1e-9
# The same for a recovery, in percent.
RECOVERY_ROUNDING = 1e-9
