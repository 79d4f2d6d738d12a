"""The methods of the paper POINTS (Wang et al. 2021), as pure functions and as a fitted predictor."""
