# Five nnet fits. Prints the seconds, the best loss and that fit's hidden weights.
args <- commandArgs(trailingOnly = TRUE)
rows <- as.matrix(read.csv(args[1], header = FALSE))
size <- as.integer(args[2])
set.seed(as.integer(args[3]))
x <- rows[, -ncol(rows)]
y <- nnet::class.ind(rows[, ncol(rows)])
two <- ncol(y) == 2
if (two) y <- y[, 2]
seconds <- system.time(fits <- lapply(1:5, function(restart) {
  nnet::nnet(x, y, size = size, entropy = two, softmax = !two, maxit = 100, rang = 0.7,
             MaxNWts = 1e6, trace = FALSE)
}))[["elapsed"]]
best <- fits[[which.min(sapply(fits, `[[`, "value"))]]
cat(seconds, best$value, format(best$wts[seq_len(size * (ncol(x) + 1))], digits = 15))
