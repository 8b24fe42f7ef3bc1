# The paper's grid with nnet and FNN: a fit per size, iteration count and fold, which serves both
# sigmoid settings, and one neighbour query for every k. Prints the seconds and the best accuracy.
rows <- as.matrix(read.csv(commandArgs(trailingOnly = TRUE)[1], header = FALSE))
set.seed(0)
x <- rows[, 1:(ncol(rows) - 2)]
label <- rows[, ncol(rows) - 1] + 1
fold <- rows[, ncol(rows)]
two <- max(label) == 2
target <- if (two) cbind(label - 1) else nnet::class.ind(label)

accuracies <- function(z, train) {
  found <- attr(FNN::knn(z[train, , drop = FALSE], z[!train, , drop = FALSE], label[train], k = 10),
                "nn.index")
  votes <- matrix(0, nrow(found), max(label))
  sapply(1:10, function(k) {
    cells <- cbind(seq_len(nrow(found)), label[train][found[, k]])
    votes[cells] <<- votes[cells] + 1
    mean(max.col(votes, ties.method = "first") == label[!train])
  })
}

best <- 0
seconds <- system.time(for (size in 1:10) for (iterations in c(10, 50, 1:10 * 100)) {
  scores <- sapply(unique(fold), function(held) {
    train <- fold != held
    scaled <- scale(x, colMeans(x[train, ]), apply(x[train, ], 2, sd))
    fit <- nnet::nnet(scaled[train, ], target[train, ], size = size, entropy = two, softmax = !two,
                      maxit = iterations, rang = 0.7, MaxNWts = 1e6, trace = FALSE)
    z <- cbind(1, scaled) %*% matrix(fit$wts[seq_len(size * (ncol(x) + 1))], ncol = size)
    c(accuracies(z, train), accuracies(plogis(z), train))
  })
  best <- max(best, rowMeans(scores))
})[["elapsed"]]
cat(seconds, best)
