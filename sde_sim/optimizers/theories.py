"""The results that hold for some update rules and not for others."""

from enum import Enum

_MEASURE = 'It can only be measured: by run_optimizer, by reality, or by a sweep with simulate="optimizer".'


class Theory(Enum):
    """Each value is the refusal for a rule that the theory does not cover."""

    LEMMA4 = "Lemma 4 is about AdamW and Adam+L2, not {name}. "
    SDE = "The SDE models are derived for Adam, RMSprop and SGD, not for {name}. " + _MEASURE
    NONLINEAR_SDE = 'The "nonlinear" model is for AdamW and Adam+L2, not {name}.'
    PREDICTION = "predict needs an update that is smooth and forgets its past, and has none for {name}. " + _MEASURE
    FULL_MATRIX = '{name} has no preconditioner with a matrix form. Leave out preconditioner="full".'
    STABILITY = "This bound assumes a running mean v of g²: AdamW, AdamL2 or RMSprop, not {name}."

    def refusal(self, name: str, covered: "frozenset[Theory]") -> str:
        words = self.value.format(name=name)
        if self is not Theory.LEMMA4:
            return words
        return words + ("Use sde(...).stationary()." if Theory.SDE in covered else _MEASURE)


FOR_INDEPENDENT_BATCHES = {
    Theory.LEMMA4: "Lemma 4 assumes independent batches",
    Theory.SDE: "The SDE models assume independent batches",
    Theory.STABILITY: "The stability bounds assume independent batches",
}
