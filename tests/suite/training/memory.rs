//! What spares memory and work: recomputation, frozen weights and sparse updates.

use popart::{Configured, LossScaling, Recomputation};

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    fn deep(x: f32[batch, 4], labels: i32[batch]) -> f32[] {
        let mut h = dense(x, 8) as "in";
        for i in 0..16 {
            h = #[recompute] {
                let wide = dropout(tanh(dense(h, 64) as "{i}.up"), 0.1);
                h + (dense(wide, 8) as "{i}.down") * 0.1
            };
        }
        cross_entropy(dense(h, 3) as "out", labels)
    }

    /// It looks rows up twice. If it `is_dense`, it also uses the table in a way that adds nothing.
    fn looked_up(ids: i32[n], rows: usize, is_dense: bool) -> f32[] {
        var table: f32[rows, 4] = init::normal(0.0, 1.0);
        let loss = sum(sin(embedding(table, ids))) + sum(square(take(table, ids[..1], axis = 0)));
        if is_dense { loss + sum(table) * 0.0 } else { loss }
    }
}

/// The bytes that a step needs for variables and for temporaries, as a budget of none reports them.
fn needs(model: Model, optimizer: impl Optimizer, choice: Recomputation, inputs: impl popart::Inputs) -> [usize; 2] {
    let configure = |it: &mut SessionOptions| (it.memory_budget, it.training.recomputation) = (Some(0), choice);
    let mut training = session(model, optimizer, &Device::cpu().with_threads(1), configure).unwrap();
    let text = assert_fails(training.step(inputs), &["memory_budget"]);
    let mut numbers = text.split(' ').filter_map(|word| word.parse().ok());
    [(); 2].map(|()| numbers.next().unwrap())
}

const CHOICES: [Recomputation; 3] = [Recomputation::Off, Recomputation::Marked, Recomputation::Automatic];

#[test]
fn recomputation_changes_no_result_even_with_dropout() -> Result<()> {
    for device in devices() {
        let [kept, marked] = [Recomputation::Off, Recomputation::Marked].map(|choice| {
            let mut training = session(deep::model(), Sgd::new(0.1), &device, |it| it.training.recomputation = choice)?;
            (0..2).try_for_each(|step| training.step(batch(5, step)).map(drop))?;
            training.read_weights()
        });
        assert_weights_near(&marked?, &kept?, 1e-6);
    }
    Ok(())
}

#[test]
fn marked_blocks_save_memory() {
    let [kept, marked, both] = CHOICES.map(|choice| needs(deep::model(), Sgd::new(0.1), choice, batch(2048, 0))[1]);
    assert!(marked < kept / 3 && both < kept / 3, "{kept}, {marked} and {both} bytes");
}

#[test]
fn automatic_recomputation_saves_memory_and_changes_no_result() -> Result<()> {
    graph! {
        fn plain(x: f32[batch, 4], labels: i32[batch]) -> f32[] {
            let mut h = x;
            for i in 0..36 {
                h = tanh(dense(h, 32) as "{i}");
            }
            cross_entropy(h, labels)
        }
    }
    let [kept, marked, chosen] = CHOICES.map(|choice| needs(plain::model(), Sgd::new(0.1), choice, batch(2048, 0))[1]);
    assert!(marked == kept && chosen < kept / 2, "{kept}, {marked} and {chosen} bytes");
    let [kept, chosen] = [Recomputation::Off, Recomputation::Automatic].map(|choice| {
        let mut training =
            session(plain::model(), Sgd::new(0.1), &Device::cpu(), |it| it.training.recomputation = choice)?;
        training.step(batch(64, 0))?;
        training.read_weights()
    });
    assert_weights_near(&chosen?, &kept?, 1e-6);
    Ok(())
}

#[test]
fn frozen_layers_keep_no_activations() {
    let needs = |optimizer: Configured| needs(deep::model(), optimizer, Recomputation::Off, batch(2048, 0));
    let (all, head) = (needs(Adam::new(0.1).configured()), needs(Adam::new(0.1).freeze("*").unfreeze("out.*")));
    assert!(head[1] < all[1] / 4, "{all:?} and {head:?} bytes");
}

#[test]
fn an_embeddings_gradient_does_not_take_the_room_of_its_table() {
    let (rows, ids) = (1 << 20, array![5, 7, 5]);
    for optimizer in [Sgd::new(0.1).configured(), Sgd::new(0.1).clip_norm(1), Adam::new(0.1).sparse("table")] {
        let [_, temporaries] = needs(looked_up::model(rows, false), optimizer, Recomputation::Off, &ids);
        assert!(temporaries < rows, "{temporaries} bytes");
    }
}

#[test]
fn updating_only_the_used_rows_gives_what_the_whole_gradient_does() -> Result<()> {
    for device in devices() {
        for optimizer in [Sgd::new(0.1).clip_norm(1), Adagrad::new(0.1).sparse("table")] {
            let mut sparse = session(looked_up::model(40, false), optimizer.clone(), &device, |options| {
                options.training.loss_scaling = LossScaling::Fixed(4.);
            })?;
            let is_sgd = format!("{optimizer:?}").starts_with("Sgd");
            let whole = if is_sgd { optimizer } else { Adagrad::new(0.1).configured() };
            let mut dense = TrainingSession::new(looked_up::model(40, true), whole, &device)?;
            for (ids, decay) in [(array![5, 39, 5, 0], 0.), (array![1, 1, 1, 1], 0.5), (array![7, 5, 3, 2], 0.)] {
                assert_fails(sparse.step(array![1, 2, 3, 40]), &["embedding", "unchanged"]);
                for training in [&mut sparse, &mut dense] {
                    training.set_hyperparameter("weight_decay", if is_sgd { decay } else { 0. })?;
                    training.step(&ids)?;
                }
            }
            assert_weights_near(&sparse.read_weights()?, &dense.read_weights()?, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn sparse_rows_rest_until_they_are_used() -> Result<()> {
    let optimizer = || Adam::new(0.1).sparse("table");
    let mut training = TrainingSession::new(looked_up::model(3, false), optimizer(), &Device::cpu())?;
    training.step(array![0, 1])?;
    let before: Array2<f32> = training.read_weights()?.array("table")?;
    training.step(array![1, 1])?;
    let after: Array2<f32> = training.read_weights()?.array("table")?;
    assert_eq!([0, 1, 2].map(|row| before.row(row) == after.row(row)), [true, false, true]);
    let mut tied = TrainingSession::new(looked_up::model(3, true), optimizer(), &Device::cpu())?;
    assert_fails(tied.step(array![0]), &["'table' can't be `sparse`"]);
    Ok(())
}
