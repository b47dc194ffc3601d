/* ---- The model ---- */

/* A committee of members, which a lower fidelity may guide. Or, if it has loadings, a field whose
 * coordinates `lower` predicts. */
typedef struct Model {
    size_t n_rows, n_out;               /* the inputs that its members see, and its outputs */
    size_t n_groups, n_columns, widest; /* n_columns counts every member's outputs */
    size_t scratch;                     /* where its own starts, after what the members use */
    const struct Model *lower;
    size_t n_guides;
    const double *guides;            /* the outputs of `lower` that end its members' inputs */
    const double *loadings, *offset; /* (n_out, coordinates) and (n_out) */
    const double *sharing;           /* (n_out): the factor on the coordinates' learned noise */
    const double *x_centre, *x_inverse;
    const double *x_floor; /* where positive, the input is its logarithm, and straight below this */
    size_t n_indicators;
    const double *indicators; /* for each: its input, the category's code, and its mean */
    const double *y_centre, *y_scale;
    /* Rows of: whether the output's link has a low end, and a high one; those ends; whether it has
     * a low bound, and a high one; those bounds. NULL if no output has any. */
    const double *y_limits;
    size_t n_nodes;
    const double *nodes, *node_weights;
    const double *epistemic, *flat, *noise;
    const Layer *noise_head; /* gives the logarithm of the relative noise */
    size_t n_members;
    const Member *members;
    const double *inverse_reach; /* (n_groups, n_out) */
    double disagreement;
    /* For each input: the ends of the runs, the rate at which distance counts beyond them, and
     * whether no run varied it, which leaves those in the user's units. */
    const double *extent;
    const double *growth; /* of a network's variance, with that squared distance */
    double least_var;
    size_t n_bulges, n_products; /* functions that the training design could not show */
    const double *bulges;        /* for each: its input, its number of levels, and the levels */
    const double *products;      /* for each: two inputs, and what they are measured from */
    const double *gap_variances;
    Net shape; /* if it has layers, gives the cube root of the relative noise */
    const double *shape_slopes, *shape_means;
    /* The rest is of the outermost model alone. */
    size_t n_codes;
    const double *codes; /* for each category: its input, and its code */
    /* Bit 0 says whether known inputs are propagated layer by layer, and bit 1 whether others are. */
    int by_layers;
    int is_network, is_uncertain, is_calibrated;
    double tolerance;
    size_t bits;
    const double *directions; /* of Sobol' points: for each coordinate, `bits` whole numbers */
} Model;
