from tagi_cy.surrogate import Surrogate

class Runtime:
    def __init__(self, model: Surrogate, propagation: bool, tolerance: float | None) -> None: ...
