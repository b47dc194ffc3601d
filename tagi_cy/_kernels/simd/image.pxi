# Loops over images, whose pixels are short runs of channels with no padding between them.


cdef inline void copy_fixed(
    Py_ssize_t piece, Py_ssize_t n, Py_ssize_t size, char* source, Py_ssize_t source_step,
    char* target, Py_ssize_t target_step,
) noexcept nogil:
    """Runs of up to two pieces, as two moves that may overlap. `piece` is a constant."""
    cdef Py_ssize_t i
    for i in range(n):
        memcpy(target + i * target_step, source + i * source_step, piece)
        memcpy(target + i * target_step + size - piece, source + i * source_step + size - piece,
               piece)


cdef inline void add_run(Py_ssize_t length, real* source, real* target) noexcept nogil:
    cdef Py_ssize_t j, lanes = sizeof(floats) // sizeof(real), whole = length // lanes
    for j in range(whole):
        if real is float:
            (<floats*>target)[j] = (<floats*>target)[j] + (<floats*>source)[j]
        else:
            (<doubles*>target)[j] = (<doubles*>target)[j] + (<doubles*>source)[j]
    for j in range(whole * lanes, length):
        target[j] += source[j]


cdef void move_runs(
    Py_ssize_t n, Py_ssize_t length, real* source, Py_ssize_t source_step, real* target,
    Py_ssize_t target_step, bint add,
) noexcept nogil:
    """Copy or add n runs of `length` numbers; the steps from run to run are in bytes."""
    cdef Py_ssize_t i, j, size = length * sizeof(real)
    cdef char* a = <char*>source
    cdef char* b = <char*>target
    if add:
        for i in range(n):
            add_run(length, <real*>(a + i * source_step), <real*>(b + i * target_step))
    elif size >= 64:
        for i in range(n):
            for j in range((size - 1) // 64):
                memcpy(b + i * target_step + 64 * j, a + i * source_step + 64 * j, 64)
            memcpy(b + i * target_step + size - 64, a + i * source_step + size - 64, 64)
    elif size >= 32:
        copy_fixed(32, n, size, a, source_step, b, target_step)
    elif size >= 16:
        copy_fixed(16, n, size, a, source_step, b, target_step)
    elif size >= 8:
        copy_fixed(8, n, size, a, source_step, b, target_step)
    elif size:
        copy_fixed(4, n, size, a, source_step, b, target_step)


cdef inline void move_line(
    const Window* w, real* line, Py_ssize_t x, Py_ssize_t end, Py_ssize_t first, Py_ssize_t length,
    real* cells, Py_ssize_t cell_step, bint back,
) noexcept nogil:
    """For the output pixels from x to `end`, `length` numbers from `first` on in one line of
    their windows. Pixels whose run lies wholly in the image move together."""
    cdef Py_ssize_t stride = w.stride_x * w.channels, size = w.width * w.channels
    cdef Py_ssize_t at, count, before, inside, i
    while x < end:
        at = x * stride - w.pad_x * w.channels + first
        count, before, inside = end - x, 0, length
        if line == NULL:
            inside = 0
        elif at < 0 or at + length > size:
            count, before = 1, min(max(-at, 0), length)
            inside = max(min(at + length, size) - at - before, 0)
        else:
            while at + (count - 1) * stride + length > size:
                count -= 1
        if inside < length and not back:
            for i in range(count):
                memset(<char*>cells + i * cell_step, 0, length * sizeof(real))
        if inside and back:
            move_runs(count, inside, cells + before, cell_step, line + at + before,
                      stride * sizeof(real), True)
        elif inside:
            move_runs(count, inside, line + at + before, stride * sizeof(real), cells + before,
                      cell_step, False)
        x += count
        cells = <real*>(<char*>cells + count * cell_step)


cdef void move_patches(
    const Window* w, real* images, Py_ssize_t image_step, const Patches* patches, bint back
) noexcept nogil:
    """Gather the patches from the images, or add them `back` where they came from."""
    cdef Py_ssize_t span = w.size_x * w.channels, done = 0, count, column, length, line, first
    cdef Py_ssize_t x = patches.first_pixel % w.out_width
    cdef Py_ssize_t y = patches.first_pixel // w.out_width % w.out_height
    cdef Py_ssize_t top = patches.first_column // span, left = patches.first_column % span
    cdef char* image = (
        <char*>images + patches.first_pixel // (w.out_width * w.out_height) * image_step
    )
    while done < patches.n_pixels:
        count = min(w.out_width - x, patches.n_pixels - done)
        column, first, line = 0, left, y * w.stride_y - w.pad_y + top
        while column < patches.n_columns:
            length = min(span - first, patches.n_columns - column)
            move_line(
                w, <real*>image + line * w.width * w.channels if 0 <= line < w.height
                else <real*>NULL, x, x + count, first, length,
                <real*>address(patches.cells, done, column), patches.cells.row_step, back,
            )
            column, first, line = column + length, 0, line + 1
        done, x, y = done + count, 0, y + 1
        if y == w.out_height:
            y, image = 0, image + image_step


cdef void choose_maxima(const Window* w, real* image, real* out, real* choice) noexcept nogil:
    """Each window's greatest value, and the number of the first pixel that has it."""
    cdef Py_ssize_t y, x, i, j, c, at, n = w.channels
    cdef real tap
    cdef bint started
    for y in range(w.out_height):
        for x in range(w.out_width):
            started = False
            for i in range(w.size_y):
                for j in range(w.size_x):
                    at, tap = tap_at(w, y, x, i, j), i * w.size_x + j
                    if at >= 0 and started:
                        for c in range(n):
                            choice[c] = tap if image[at + c] > out[c] else choice[c]
                            out[c] = larger(out[c], image[at + c])
                    elif at >= 0:
                        started = True
                        for c in range(n):
                            choice[c], out[c] = tap, image[at + c]
            out, choice = out + n, choice + n


cdef void pool(
    const Window* w, real* image, real* out, real* choice, double weight, bint back
) noexcept nogil:
    """out = Σ weight · pixel over the window, or only its `choice`; or add the transpose `back`."""
    cdef Py_ssize_t y, x, i, j, c, at, n = w.channels
    cdef real tap, factor = weight
    cdef real* source
    cdef real* target
    if not back:
        memset(out, 0, w.out_height * w.out_width * n * sizeof(real))
    for y in range(w.out_height):
        for x in range(w.out_width):
            for i in range(w.size_y):
                for j in range(w.size_x):
                    at, tap = tap_at(w, y, x, i, j), i * w.size_x + j
                    if at < 0:
                        continue
                    source = out if back else image + at
                    target = image + at if back else out
                    if choice == NULL:
                        for c in range(n):
                            target[c] += factor * source[c]
                    else:
                        for c in range(n):
                            target[c] += source[c] * (<real>1 if choice[c] == tap else <real>0)
            out += n
            if choice != NULL:
                choice += n


cdef void follow_routes(
    Py_ssize_t n, const Route* routes, real* source, real* target, int power, bint back
) noexcept nogil:
    """Add each run of the source to its run of the target, or the other way `back`, times that
    power of its weight."""
    cdef Py_ssize_t k, j, length, lanes = sizeof(floats) // sizeof(real)
    cdef real weight
    cdef real* a
    cdef real* b
    for k in range(n):
        weight = routes[k].weight * (routes[k].weight if power == 2 else 1)
        length = routes[k].length
        a, b = source + routes[k].source, target + routes[k].target
        if back:
            a, b = b, a
        while length >= lanes:
            if real is float:
                add_scaled(<floats*>b, <char*>&weight, <floats*>a)
            else:
                add_scaled(<doubles*>b, <char*>&weight, <doubles*>a)
            a, b, length = a + lanes, b + lanes, length - lanes
        for j in range(length):
            b[j] += weight * a[j]


cdef void channel_sums(
    Py_ssize_t pixels, Py_ssize_t channels, real* a, real* b, int power, double* total
) noexcept nogil:
    """Add each channel's Σ a b^power, for a power of 1 or 2, or Σ a without b."""
    cdef Py_ssize_t i, c
    for i in range(pixels):
        if b == NULL:
            for c in range(channels):
                total[c] += a[i * channels + c]
        else:
            for c in range(channels):
                total[c] += <double>a[i * channels + c] * b[i * channels + c] * (
                    b[i * channels + c] if power == 2 else <real>1
                )


cdef void channel_affine(
    Py_ssize_t pixels, Py_ssize_t channels, real* x, real* slope, real* shift, real* out, bint add
) noexcept nogil:
    """out = slope x + shift, by channel, or that added to out. The shift may be NULL."""
    cdef Py_ssize_t i, c
    for i in range(pixels):
        for c in range(channels):
            out[c] = (
                slope[c] * x[c] + (shift[c] if shift != NULL else <real>0)
                + (out[c] if add else <real>0)
            )
        x, out = x + channels, out + channels
