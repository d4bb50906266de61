"""The maths verifier. It judges whether an answer is one finished value, and leaves the algebra to math-verify."""
