"""The routes to torch.ao's quantization flow and to torch's own LSTM."""
