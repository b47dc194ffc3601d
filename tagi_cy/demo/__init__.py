"""The experiment of Goulet and Nguyen's paper on the mixture ReLU."""
