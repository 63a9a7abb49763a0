"""What `-h` prints for the commands whose `--help` is longer than a screen."""

SCREENS = {
    "train": """\
usage: ddpm-hf train DATA [flags]
Train a model on a folder, an archive, a table, an array or a Hub dataset.

  ddpm-hf train drawings --output_dir my-model --max_train_minutes 10
  ddpm-hf train photos --latent --resume_from_checkpoint latest
  ddpm-hf train uoft-cs/cifar10 --recipe paper

  --output_dir DIR            where the model goes (default: ddpm-model)
  --max_train_minutes N       stop after this much training
  --max_train_steps N         stop at this step
  --resume_from_checkpoint latest    go on from where the run stopped
  --resolution SIDE           the size to train at, as 64 or 48x64
  --latent                    much faster for photographs above 64 pixels
  --class_conditional         learn the folder names or labels as classes
  --random_flip               mirror pictures at random
  --model NAME                tiny, latent, small, cifar10 or lsun256
  --pretrained_model_name_or_path MODEL    fine-tune this model
  --recipe paper              train as the paper does, which learns later
  --push_to_hub               upload the model and its card at the end""",
    "sample": """\
usage: ddpm-hf sample MODEL [flags]
Write pictures from a model folder, a checkpoint or a Hub id.

  ddpm-hf sample my-model --num_images 64 --output_dir samples
  ddpm-hf sample my-model --class_labels all --guidance_scale 2
  ddpm-hf sample my-model --image photo.jpg --mask_image mask.png

  --output_dir DIR            where the pictures go (default: samples)
  --num_images N              how many (default: 16)
  --seed N                    another seed gives other pictures
  --num_inference_steps N     fewer steps are faster (default: 20)
  --class_labels NAME ...     the classes to draw in turn, or all
  --guidance_scale X          above 1, follow the class more closely
  --condition_image PATH      for a paired model: a picture or a folder
  --image PATH                a picture to vary
  --mask_image PATH           white where that picture is to be repainted""",
    "evaluate": """\
usage: ddpm-hf evaluate MODEL... DATA [flags]
Score a model, or compare several, against real pictures.

  ddpm-hf evaluate my-model photos
  ddpm-hf evaluate my-model/checkpoint-* photos
  ddpm-hf evaluate my-model photos --metrics fd_dinov2,precision,recall

  --metrics NAMES             with commas (default: a quick summary)
  --num_images N              more samples give steadier scores
  --split NAME                the part of the data to compare with
  --write_card                record the scores in the model's card""",
    "distill": """\
usage: ddpm-hf distill MODEL [flags]
Train a student that draws the model's pictures in a few steps.

  ddpm-hf distill my-model --output_dir student --max_train_minutes 5

  --output_dir DIR            where the student goes (default: ddpm-student)
  --num_inference_steps N     the student's steps (default: 3)
  --max_train_minutes N       stop after this much training
  --resume_from_checkpoint latest    go on from where the run stopped
  --guidance_scale X          the model's guidance, for the student to learn
  --push_to_hub               upload the student and its card at the end""",
}
