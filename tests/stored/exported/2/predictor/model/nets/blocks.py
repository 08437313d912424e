from torch import nn


class Scale(nn.Module):
    factor = 2.0

    def forward(self, x):
        return self.factor * x

    def get_extra_state(self):
        return {"factor": self.factor}

    def set_extra_state(self, state):
        self.factor = state["factor"]
